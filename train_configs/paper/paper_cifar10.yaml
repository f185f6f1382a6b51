# The paper's Table 1, CIFAR-10. For a GPU; not yet run to its end.
model:
  name: lipshift_49m
  drop_rate: 0.4
  drop_path_rate: 0.2
data:
  source: cifar10
  crop_padding: 4
loss:
  name: emma
optimizer:
  name: adamw
  lr: 5e-4
  schedule: cosine
  final_lr_share: 0.01
  weight_decay: 0.01
  clip: 3
epochs: 500
batch_size: 128
