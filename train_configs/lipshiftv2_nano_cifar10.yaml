# The shipped lipshiftv2_nano.cifar10_v1. It continues from a run of lipshiftv2_nano_stage1, with more augmentation.
model:
  name: runs/lipshiftv2_nano_stage1
data:
  source: cifar10
  crop_padding: 3
  flip: true
  jitter: 0.2
  erase: 8
loss:
  name: emma
  temperature: 0.125
  eps_multiple: 2.5
  eps_ramp: 0
optimizer:
  name: orthogonal
  lr: 3e-3
  orthogonal_lr: 0.015
  beta2: 0.99
  weight_decay: 0
  clip: null
  schedule: linear
  hold: 0.1
  final_lr_share: 0
epochs: 72
batch_size: 512
prove_every: 10
