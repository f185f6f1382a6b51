# The core of the shipped lipshift_t.cifar10_v1: a third of its width, three of its blocks, and no shift.
base: lipshift_cpu
model:
  name: lipshift_t
  shift_divisions: 1024
epochs: 6
