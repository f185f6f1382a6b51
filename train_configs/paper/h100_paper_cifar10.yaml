# The paper's full run of 191,500 steps, with less time spent between them. Not timed.
base: paper_cifar10
runtime:
  compile: true
validate_every: 10
prove_every: 250
