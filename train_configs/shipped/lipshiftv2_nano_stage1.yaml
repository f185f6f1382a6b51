# The first stage of the shipped lipshiftv2_nano.cifar10_v1.
base: lipshiftv2_nano
model:
  input_filter: false
loss:
  eps_ramp: 0.2
epochs: 50
