# The paper's ablation of model size. For a GPU; not yet run to its end.
config: lipshift_t_light
epochs: 800
vary:
  model.name: [lipshift_t_light, lipshift_t, lipshift_s, lipshift_b]
