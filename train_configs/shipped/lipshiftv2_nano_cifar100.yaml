# The shipped lipshiftv2_nano.cifar100.
base: lipshiftv2_nano
model:
  input_filter: false
data:
  source: cifar100
  crop_padding: 1
loss:
  temperature: 0.1
  eps_multiple: 3
  eps_ramp: 0.2
epochs: 26
