# The paper's family in minutes on a CPU: three narrow blocks whose branches outweigh their skips.
base: lipshiftv2_pico
model:
  input_filter: false
  name: lipshift_t_light
  depths: [0, 1, 1, 1]
  drop_rate: 0
  drop_path_rate: 0
  embed_dim: 32
  branch_scale: 100
  conv_scale: 0.005
loss:
  eps_ramp: 0.45
optimizer:
  gain_lr: 0
estimate:
  vectors: 4
epochs: 8
prove_every: 0
