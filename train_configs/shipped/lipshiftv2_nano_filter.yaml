# The shipped lipshiftv2_nano.cifar10.
base: lipshiftv2_nano
data:
  crop_padding: 3
  mild_finish: 0.12
loss:
  temperature: 0.14
  eps_multiple: 3
  eps_ramp: 0.3
optimizer:
  hold: 0.2
epochs: 160
batch_size: 768
validate_every: 4
prove_every: 0
