# lipshift_t on Tiny ImageNet.
model:
  name: lipshift_t
  form: compact
  compact_widths: [8, 32, 128, 512]
  compact_depths: [1, 1, 4, 2]
data:
  source: tiny-imagenet
  crop_padding: 0
  flip: true
loss:
  name: emma
  temperature: 0.15
  eps_multiple: 3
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
epochs: 40
batch_size: 512
prove_every: 10
