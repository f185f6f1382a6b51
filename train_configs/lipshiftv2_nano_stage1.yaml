# The first stage of the shipped lipshiftv2_nano.cifar10_v1.
model:
  name: lipshiftv2_nano
data:
  source: cifar10
  crop_padding: 2
  flip: true
loss:
  name: emma
  temperature: 0.15
  eps_multiple: 2.5
  eps_ramp: 0.2
optimizer:
  name: orthogonal
  lr: 3e-3
  orthogonal_lr: 0.02
  beta2: 0.99
  weight_decay: 0
  clip: null
  schedule: linear
  hold: 0.3
  final_lr_share: 0
epochs: 50
batch_size: 512
prove_every: 10
