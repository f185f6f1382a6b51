# The shipped lipshift_t.cifar100. It starts from the result of lipshift_t_cifar100_stage2.
base: lipshift_t_cifar100_stage2
model:
  name: lipshift_t.cifar100_v2
  input_filter: true
  filter_limit: 1.25
data:
  crop_padding: 3
  mild_finish: 0.15
loss:
  saturation: 0.2
epochs: 60
validate_every: 10
prove_every: 0
