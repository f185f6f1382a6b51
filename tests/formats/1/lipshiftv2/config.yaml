format_version: 1
model:
  name: lipshiftv2_pico
  depths:
  - 1
  - 1
  drop_rate: null
  drop_path_rate: null
  embed_dim: null
  branch_scale: null
  conv_scale: null
  widths:
  - 32
  - 16
  patch_size: 2
  activation: null
  shift_divisions: null
data:
  source: digits
  img_size: null
  validation_fraction: 0.02
  crop_padding: 0
  flip: false
  generated: null
  generated_count: null
  generated_ratio: 3.0
loss:
  name: emma
  temperature: 0.2
  eps_multiple: 3.0
  eps_ramp: 0.1
  trades_weight: 1.0
optimizer:
  name: orthogonal
  lr: 0.003
  gain_lr: null
  orthogonal_lr: 0.02
  momentum: 0.9
  beta2: 0.99
  weight_decay: 0.0
  clip: null
  schedule: linear
  hold: 0.3
  final_lr_share: 0.0
  average_decay: 0.0
estimate:
  vectors: 1
  iterations: 1
runtime:
  precision: fp32
  compile: auto
  threads: null
eps: 0.1411764705882353
epochs: 4
max_steps: null
batch_size: 64
accumulation: 1
seed: 0
prove_every: 1
log_with: []
