# The second stage of the shipped lipshiftv2_tiny.cifar10_extra. At the first's rates, accuracy has stopped rising.
base: lipshiftv2_tiny_extra_stage1
model:
  name: runs/lipshiftv2_tiny_extra_stage1
data:
  generated_ratio: 1
loss:
  eps_multiple: 2.5
  eps_ramp: 0
optimizer:
  lr: 1.5e-3
  orthogonal_lr: 0.007
  hold: 0
  final_lr_share: 0.45
epochs: 44
