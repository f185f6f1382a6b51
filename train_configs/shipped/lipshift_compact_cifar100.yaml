# The shipped lipshift_t.cifar100_v1.
base: lipshift_compact
model:
  input_filter: false
  compact_widths: [16, 96, 256, 512]
data:
  source: cifar100
  crop_padding: 1
loss:
  temperature: 0.1
  eps_multiple: 3
  eps_ramp: 0.3
optimizer:
  hold: 0.2
epochs: 42
batch_size: 1024
prove_every: 10
