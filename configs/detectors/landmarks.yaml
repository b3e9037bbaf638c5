# The landmark CNN that follows FaceBoxes.
out: runs/landmarks
model: {name: landmarks}
train:
  batch: 64
  steps: 2000
  optimizer: muon
  lr: 4e-3
  weight_decay: 0.05
  warmup: 50
checkpoint: {every: 1000}
log: {every: 200, validate_every: 1000}
