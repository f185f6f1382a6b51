# The shipped lipshift_t.cifar10_v2.
base: lipshift_compact
model:
  input_filter: false
  compact_widths: [32, 128, 256, 512]
data:
  crop_padding: 2
  jitter: 0.1
  mild_finish: 0.2
loss:
  eps_multiple: 2.75
  eps_ramp: 0.3
optimizer:
  hold: 0.2
epochs: 80
batch_size: 1024
prove_every: 10
