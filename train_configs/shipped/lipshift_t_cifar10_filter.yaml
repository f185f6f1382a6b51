# The shipped lipshift_t.cifar10. It starts from the result of lipshift_t_cifar10_stage2.
base: lipshift_t_cifar10_stage2
model:
  name: lipshift_t.cifar10_v3
  input_filter: true
  filter_limit: 1.25
data:
  jitter: 0.1
  erase: 0
  mild_finish: 0.15
loss:
  temperature: 0.14
optimizer:
  orthogonal_lr: 0.02
epochs: 110
validate_every: 10
prove_every: 0
