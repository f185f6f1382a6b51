# The shipped lipshift_t.cifar10_v3. It starts from the result of lipshift_compact_cifar10.
base: lipshift_compact_cifar10
model:
  name: lipshift_t.cifar10_v2
data:
  jitter: 0.15
  erase: 6
  mild_finish: 0.2
loss:
  eps_multiple: 3
  eps_ramp: 0
optimizer:
  orthogonal_lr: 0.014
  hold: 0.05
epochs: 36
validate_every: 4
