# Sized for two hours on one CPU core with bfloat16.
model:
  name: lipshiftv2_tiny
data:
  source: cifar10
  crop_padding: 3
  flip: true
  jitter: 0.2
  erase: 8
  mild_finish: 0.12
loss:
  name: emma
  temperature: 0.15
  eps_multiple: 2.75
  eps_ramp: 0.3
optimizer:
  name: orthogonal
  lr: 3e-3
  orthogonal_lr: 0.02
  beta2: 0.99
  weight_decay: 0
  clip: null
  schedule: linear
  hold: 0.15
  final_lr_share: 0
epochs: 150
batch_size: 512
prove_every: 10
