# The paper's Table 1, CIFAR-100 with generated data. For a GPU; not yet run to its end.
# Needs --generated PATH. A batch is 128 real images and 384 generated ones.
model:
  name: lipshift_49m
  drop_rate: 0.4
  drop_path_rate: 0.2
data:
  source: cifar100
  crop_padding: 4
  generated_ratio: 3
  generated_count: 5000000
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
batch_size: 512
