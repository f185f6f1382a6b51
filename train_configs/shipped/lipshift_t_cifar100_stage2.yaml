# The shipped lipshift_t.cifar100_v2. It starts from the result of lipshift_compact_cifar100.
base: lipshift_compact_cifar100
model:
  name: lipshift_t.cifar100_v1
data:
  crop_padding: 2
  jitter: 0.1
  mild_finish: 0.2
loss:
  eps_ramp: 0
  saturation: 0.15
optimizer:
  hold: 0.05
epochs: 80
validate_every: 5
