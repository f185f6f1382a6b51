# The shipped lipshiftv2_nano.cifar10. It continues from a run of lipshiftv2_nano_stage3, with a smaller radius.
model:
  name: runs/lipshiftv2_nano_stage3
data:
  source: cifar10
  crop_padding: 2
  flip: true
  jitter: 0.2
  erase: 8
  mild_finish: 0.25
loss:
  name: emma
  temperature: 0.125
  eps_multiple: 2
  eps_ramp: 0
optimizer:
  name: orthogonal
  lr: 1e-3
  orthogonal_lr: 0.005
  beta2: 0.99
  weight_decay: 0
  clip: null
  schedule: linear
  hold: 0.05
  final_lr_share: 0
epochs: 24
batch_size: 512
prove_every: 10
