# What the tests of training start from. `plain_torch` in training.py repeats these numbers.
seed: 7
data: {loader: torch}
model: {name: tiny, dim: 8, side: 16}
loss: {margin: am, m: 0.35, t: 1.2, fixed: false, scale: 16}
train:
  batch: 12
  steps: 10
  lr: 0.002
  warmup: 0
  weight_decay: 0.01
  schedule: cosine
  clip: 0
  precision: float32
log: {every: 1}
