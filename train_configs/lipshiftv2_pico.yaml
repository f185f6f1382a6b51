# The default: minutes on a laptop.
model:
  name: lipshiftv2_pico
  input_filter: true
data:
  source: cifar10
  crop_padding: 0
  flip: true
loss:
  name: emma
  temperature: 0.2
  eps_multiple: 3
  eps_ramp: 0.1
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
epochs: 10
batch_size: 256
prove_every: 1
