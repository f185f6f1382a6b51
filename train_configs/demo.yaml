# `lipshift demo`: seconds, on scikit-learn's 8x8 handwritten digits.
base: lipshiftv2_pico
model:
  depths: [1, 1, 1]
  widths: [32, 64, 128]
  patch_size: 2
data:
  source: digits
  validation_fraction: 0.05
  flip: false
epochs: 20
batch_size: 64
