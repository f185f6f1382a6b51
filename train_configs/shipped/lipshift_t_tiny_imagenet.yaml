# The first stage of lipshift_t.tiny_imagenet. Its early widths are as narrow as a JPEG's detail allows.
base: lipshift_compact_tiny_imagenet
model:
  input_filter: false
  compact_widths: [8, 32, 128, 448]
  compact_depths: [1, 1, 4, 4]
data:
  crop_padding: 2
  mild_finish: 0.2
loss:
  temperature: 0.125
epochs: 48
batch_size: 768
validate_every: 4
prove_every: 0
