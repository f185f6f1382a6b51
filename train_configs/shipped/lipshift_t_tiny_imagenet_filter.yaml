# The shipped lipshift_t.tiny_imagenet. It starts from the result of lipshift_t_tiny_imagenet_stage2.
base: lipshift_t_tiny_imagenet_stage2
model:
  name: lipshift_t.tiny_imagenet_v1
  input_filter: true
  filter_limit: 1.5
epochs: 40
