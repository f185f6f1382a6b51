# For a GPU. Untrained: nobody has run this recipe to its end.
base: lipshiftv2_small
model:
  name: lipshiftv2_base
