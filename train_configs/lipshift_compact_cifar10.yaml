# The shipped lipshift_t.cifar10.
model:
  name: lipshift_t
  form: compact
  compact_widths: [32, 128, 256, 512]
data:
  source: cifar10
  crop_padding: 2
  flip: true
  jitter: 0.1
  mild_finish: 0.2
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
  hold: 0.2
  final_lr_share: 0
epochs: 80
batch_size: 1024
prove_every: 10
