# The shipped lipshiftv2_nano.tiny_imagenet. Larger patches keep the cost of an image that of CIFAR.
model:
  name: lipshiftv2_nano
  patch_size: 8
data:
  source: tiny-imagenet
  crop_padding: 2
  flip: true
loss:
  name: emma
  temperature: 0.15
  eps_multiple: 3
  eps_ramp: 0.2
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
epochs: 9
batch_size: 512
prove_every: 10
