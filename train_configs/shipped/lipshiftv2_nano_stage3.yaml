# The third stage of the shipped lipshiftv2_nano.cifar10_v2. It starts from the result of the first two.
base: lipshiftv2_nano_cifar10
model:
  name: lipshiftv2_nano.cifar10_v1
data:
  mild_finish: 0.1
loss:
  eps_multiple: 2.75
optimizer:
  orthogonal_lr: 0.02
  hold: 0.05
epochs: 120
