# The paper's batch-size ablation, at a scale that one CPU core trains in minutes.
config: lipshift_t_light
model:
  embed_dim: 16
  depths: [1, 1, 1, 1]
epochs: 1
vary:
  batch_size: [128, 256, 512, 2048]
