# The shipped lipshift_t.tiny_imagenet_v1 and _v2. It continues from a run of lipshift_t_tiny_imagenet.
base: lipshift_t_tiny_imagenet
model:
  name: runs/lipshift_t_tiny_imagenet
data:
  crop_padding: 4
  mild_finish: 0.15
loss:
  temperature: 0.1
  eps_multiple: 2.5
  eps_ramp: 0
  saturation: 0.25
optimizer:
  orthogonal_lr: 0.016
  hold: 0.05
epochs: 46
