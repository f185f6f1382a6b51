# The shipped lipshiftv2_nano.cifar10_v2. It continues from a run of lipshiftv2_nano_stage3, with a smaller radius.
base: lipshiftv2_nano_stage3
model:
  name: runs/lipshiftv2_nano_stage3
data:
  crop_padding: 2
  mild_finish: 0.25
loss:
  eps_multiple: 2
optimizer:
  lr: 1e-3
  orthogonal_lr: 0.005
epochs: 24
