# The shipped backbone. It adds the input filter to the result of lipshiftv2_photo_backbone, on the same data.
base: lipshiftv2_photo_backbone
model:
  name: lipshiftv2_photo.imagenet_subsets_v1
  input_filter: true
  filter_limit: 1.5
optimizer:
  orthogonal_lr: 0.011
epochs: 6
