# The range of the paper's learning-rate ablation. For a GPU; not yet run to its end.
config: lipshift_t_light
vary:
  optimizer.lr: [1e-4, 5e-4, 1e-3, 5e-3]
