# The paper's family through its compact form, in minutes on a CPU. `--model lipshift_t` starts from this.
base: lipshiftv2_pico
model:
  name: lipshift_t
  form: compact
loss:
  temperature: 0.15
  eps_multiple: 2.5
  eps_ramp: 0.4
epochs: 8
batch_size: 384
prove_every: 4
