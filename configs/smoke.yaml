# A tiny network for a few seconds: it shows that the data, the ranks and the run folder work.
out: runs/smoke
model: {name: tiny, dim: 128}
loss: {margin: am, t: 1.2, scale: 16}
train:
  batch: 24
  steps: 30
  lr: 0.002
  warmup: 5
  schedule: constant
  precision: float32
checkpoint: {every: 10}
log: {every: 1}
