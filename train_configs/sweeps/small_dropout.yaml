# The paper's dropout ablation, at a scale that one CPU core trains in minutes.
config: lipshift_t_light
model:
  embed_dim: 16
  depths: [1, 1, 1, 1]
optimizer:
  lr: 5e-3
epochs: 3
vary:
  model.drop_rate: [0, 0.2, 0.4, 0.6]
