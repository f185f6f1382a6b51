# The shipped lipshiftv2_nano.tiny_imagenet. Larger patches keep the cost of an image that of CIFAR.
base: lipshiftv2_nano
model:
  input_filter: false
  patch_size: 8
data:
  source: tiny-imagenet
loss:
  eps_multiple: 3
  eps_ramp: 0.2
epochs: 9
