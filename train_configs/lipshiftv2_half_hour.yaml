# Sized for half an hour on two CPU cores with bfloat16.
model:
  name: lipshiftv2_nano
  patch_size: 2
  widths: [48, 128, 256, 384, 384]
  depths: [2, 3, 3, 0, 1]
  shift_divisions: 16
data:
  source: cifar10
  crop_padding: 2
  flip: true
  jitter: 0.15
  erase: 6
  mild_finish: 0.1
loss:
  name: emma
  temperature: 0.15
  eps_multiple: 2.75
  eps_ramp: 0.4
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
epochs: 44
batch_size: 512
prove_every: 10
