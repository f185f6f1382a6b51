# The shipped lipshiftv2_photo.imagenet_subsets_v1. Its card lists the data.
# `benchmarks/backbone_start.py` writes the starting weights.
base: lipshift_t_tiny_imagenet_stage2
model:
  name: runs/backbone_start
  form: dense
  compact_widths: null
  compact_depths: null
loss:
  eps_multiple: 2
optimizer:
  orthogonal_lr: 0.006
data:
  validation_fraction: 0.01
  crop_padding: 2
epochs: 5
validate_every: 1
