# The range of the paper's dropout ablation. For a GPU; not yet run to its end.
config: lipshift_t_light
vary:
  model.drop_rate: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
