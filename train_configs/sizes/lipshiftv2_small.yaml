# For a GPU. Untrained: nobody has run this recipe to its end.
base: lipshiftv2_nano
model:
  name: lipshiftv2_small
data:
  crop_padding: 4
epochs: 400
batch_size: 1024
