# The third stage of the shipped lipshiftv2_nano.cifar10. It starts from the result of the first two.
model:
  name: lipshiftv2_nano.cifar10_v1
data:
  source: cifar10
  crop_padding: 3
  flip: true
  jitter: 0.2
  erase: 8
  mild_finish: 0.1
loss:
  name: emma
  temperature: 0.125
  eps_multiple: 2.75
  eps_ramp: 0
optimizer:
  name: orthogonal
  lr: 3e-3
  orthogonal_lr: 0.02
  beta2: 0.99
  weight_decay: 0
  clip: null
  schedule: linear
  hold: 0.05
  final_lr_share: 0
epochs: 120
batch_size: 512
prove_every: 10
