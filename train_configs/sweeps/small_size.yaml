# The paper's ablation of size, with the depths of T-light, T and S, at a scale that one CPU core trains in minutes.
config: lipshift_t_light
model:
  embed_dim: 12
optimizer:
  lr: 5e-3
max_steps: 200
vary:
  model.depths: [[1, 1, 1, 1], [2, 2, 6, 2], [6, 8, 18, 6], [10, 18, 36, 10]]
