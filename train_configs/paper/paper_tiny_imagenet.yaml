# The paper's Table 1, Tiny ImageNet. For a GPU; not yet run to its end.
base: paper_cifar10
data:
  source: tiny-imagenet
