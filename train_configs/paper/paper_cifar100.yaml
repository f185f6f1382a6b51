# The paper's Table 1, CIFAR-100. For a GPU; not yet run to its end.
base: paper_cifar10
data:
  source: cifar100
