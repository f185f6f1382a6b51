# Sized for two hours on two CPU cores.
base: lipshiftv2_pico
model:
  name: lipshiftv2_nano
data:
  crop_padding: 2
loss:
  temperature: 0.15
  eps_multiple: 2.5
  eps_ramp: 0.45
epochs: 128
batch_size: 512
prove_every: 10
