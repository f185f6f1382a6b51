# The first stage of the shipped lipshiftv2_tiny.cifar10_extra. Its card lists the images to give as --generated.
base: lipshiftv2_tiny
model:
  input_filter: false
data:
  jitter: 0.15
  erase: 6
  mild_finish: 0
  generated_ratio: 2
loss:
  eps_ramp: 0.6857
  saturation: 0.1
optimizer:
  hold: 0.1714
  final_lr_share: 0.7315
epochs: 28
batch_size: 1024
validate_every: 2
