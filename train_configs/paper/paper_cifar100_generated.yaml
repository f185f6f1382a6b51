# The paper's Table 1, CIFAR-100 with generated data. For a GPU; not yet run to its end.
# Needs --generated PATH. A batch is 128 real images and 384 generated ones.
base: paper_cifar10_generated
data:
  source: cifar100
