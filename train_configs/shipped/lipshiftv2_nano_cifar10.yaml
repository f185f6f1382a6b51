# The shipped lipshiftv2_nano.cifar10_v1. It continues from a run of lipshiftv2_nano_stage1, with more augmentation.
base: lipshiftv2_nano_stage1
model:
  name: runs/lipshiftv2_nano_stage1
data:
  crop_padding: 3
  jitter: 0.2
  erase: 8
loss:
  temperature: 0.125
  eps_ramp: 0
optimizer:
  orthogonal_lr: 0.015
  hold: 0.1
epochs: 72
