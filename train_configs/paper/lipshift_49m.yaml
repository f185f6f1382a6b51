# The paper's recipe at this size. For a GPU; not yet run to its end.
base: paper_cifar10
model:
  name: lipshift_49m
