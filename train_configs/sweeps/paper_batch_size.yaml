# The range of the paper's batch-size ablation. For a GPU; not yet run to its end.
config: lipshift_t_light
vary:
  batch_size: [128, 256, 512, 1024, 2048]
