# The paper's Table 1, CIFAR-10 with generated data. For a GPU; not yet run to its end.
# Needs --generated PATH. A batch is 128 real images and 384 generated ones.
base: paper_cifar10
data:
  generated_count: 5000000
batch_size: 512
