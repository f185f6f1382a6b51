# The core of the shipped lipshift_t.cifar10_v1: a third of its width, three of its blocks, and no shift.
model:
  name: lipshift_t
  embed_dim: 32
  depths: [0, 1, 1, 1]
  shift_divisions: 1024
  drop_rate: 0
  drop_path_rate: 0
  branch_scale: 100
  conv_scale: 0.005
data:
  source: cifar10
  crop_padding: 0
  flip: true
loss:
  name: emma
  temperature: 0.2
  eps_multiple: 3
  eps_ramp: 0.45
optimizer:
  name: orthogonal
  lr: 3e-3
  gain_lr: 0
  orthogonal_lr: 0.02
  beta2: 0.99
  weight_decay: 0
  clip: null
  schedule: linear
  hold: 0.3
  final_lr_share: 0
estimate:
  vectors: 4
epochs: 6
batch_size: 256
