# The paper's family through its compact form, in minutes on a CPU. `--model lipshift_t` starts from this.
model:
  name: lipshift_t
  form: compact
data:
  source: cifar10
  crop_padding: 0
  flip: true
loss:
  name: emma
  temperature: 0.15
  eps_multiple: 2.5
  eps_ramp: 0.4
optimizer:
  name: orthogonal
  lr: 3e-3
  orthogonal_lr: 0.02
  beta2: 0.99
  weight_decay: 0
  clip: null
  schedule: linear
  hold: 0.3
  final_lr_share: 0
epochs: 8
batch_size: 384
prove_every: 4
