# Sized for half an hour on two CPU cores with bfloat16.
base: lipshiftv2_nano
model:
  depths: [2, 3, 3, 0, 1]
  widths: [48, 128, 256, 384, 384]
  patch_size: 2
  shift_divisions: 16
data:
  jitter: 0.15
  erase: 6
  mild_finish: 0.1
loss:
  eps_multiple: 2.75
  eps_ramp: 0.4
epochs: 44
