# Tuned for VRA after one pass over CIFAR-10. Longer runs do better with lipshiftv2_pico's own settings.
base: lipshiftv2_pico
model:
  filter_limit: 1.5
loss:
  temperature: 0.3
  eps_multiple: 4
  eps_ramp: 0
optimizer:
  orthogonal_lr: 0.035
epochs: 1
