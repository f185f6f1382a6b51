# The backbone's shape, from scratch.
base: lipshiftv2_nano
model:
  name: lipshiftv2_photo
data:
  source: tiny-imagenet
