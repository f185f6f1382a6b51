# `lipshift demo`: seconds, on scikit-learn's 8x8 handwritten digits.
model:
  name: lipshiftv2_pico
  widths: [32, 64, 128]
  depths: [1, 1, 1]
  patch_size: 2
data:
  source: digits
  validation_fraction: 0.05
  crop_padding: 0
  flip: false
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
epochs: 20
batch_size: 64
prove_every: 1
