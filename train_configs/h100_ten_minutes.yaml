# Sized by arithmetic, not timed: 38,400 steps of 1 TFLOP. At 11 ms each, ten minutes leave room to compile.
# It saves every 30 seconds, so a job with a time limit can repeat its command with --resume.
base: lipshiftv2_base
data:
  jitter: 0.2
  erase: 8
  cutmix: 0.5
  mild_finish: 0.1
runtime:
  compile: true
epochs: 800
validate_every: 50
prove_every: 200
