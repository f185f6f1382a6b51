# The shipped lipshiftv2_tiny.cifar10_extra. The second stage underfits, so this one sees more real images, less changed.
base: lipshiftv2_tiny_extra_stage2
model:
  name: runs/lipshiftv2_tiny_extra_stage2
data:
  crop_padding: 2
  mild_finish: 0.25
  generated_ratio: 0.6
loss:
  eps_multiple: 2.25
optimizer:
  lr: 1e-3
  orthogonal_lr: 0.0035
  final_lr_share: 0
epochs: 54
