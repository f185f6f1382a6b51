# Sized for two hours on one CPU core with bfloat16.
base: lipshiftv2_nano
model:
  name: lipshiftv2_tiny
data:
  crop_padding: 3
  jitter: 0.2
  erase: 8
  mild_finish: 0.12
loss:
  eps_multiple: 2.75
  eps_ramp: 0.3
optimizer:
  hold: 0.15
epochs: 150
