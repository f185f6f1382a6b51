# The paper's learning-rate ablation, at a scale that one CPU core trains in minutes.
config: lipshift_t_light
model:
  embed_dim: 16
  depths: [1, 1, 1, 1]
epochs: 1
vary:
  optimizer.lr: [1e-4, 5e-4, 1e-3, 5e-3]
