format_version: 1
model:
  name: lipshift_t
  depths:
  - 1
  - 0
  drop_rate: 0.4
  drop_path_rate: 0.2
  embed_dim: 12
  branch_scale: null
  conv_scale: null
  widths: null
  patch_size: null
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
  temperature: null
  eps_multiple: 1.0
  eps_ramp: 0.6666666666666666
  trades_weight: 1.0
optimizer:
  name: adamw
  lr: 0.01
  gain_lr: null
  orthogonal_lr: 0.02
  momentum: 0.9
  beta2: 0.999
  weight_decay: 0.01
  clip: 3.0
  schedule: cosine
  hold: 0.0
  final_lr_share: 0.01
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
prove_every: 0
log_with: []
