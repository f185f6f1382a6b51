# lipshift_t on Tiny ImageNet.
base: lipshift_compact_cifar100
model:
  input_filter: true
  compact_widths: [8, 32, 128, 512]
  compact_depths: [1, 1, 4, 2]
data:
  source: tiny-imagenet
  crop_padding: 0
loss:
  temperature: 0.15
epochs: 40
batch_size: 512
