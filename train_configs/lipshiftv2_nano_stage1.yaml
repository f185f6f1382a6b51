# The first stage of the shipped lipshiftv2_nano.cifar10_v1.
base: lipshiftv2_nano
loss:
  eps_ramp: 0.2
epochs: 50
