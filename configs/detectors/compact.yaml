# The default detector, from scratch. The settings were chosen on held-out WIDER FACE training photos.
out: runs/detector
train:
  batch: 32
  steps: 10000
  optimizer: muon
  lr: 8e-3
  weight_decay: 0.05
  warmup: 100
checkpoint: {every: 500}
log: {every: 50, validate_every: 1000}
