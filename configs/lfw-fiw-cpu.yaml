# SV-AM from scratch on about 30,000 real faces, in half an hour of one CPU core.
# It is a longer `lfw-cpu`, with a lower learning rate.
out: runs/lfw-fiw-cpu
data:
  augment: {crop: 0.92, brightness: 0.4, contrast: 0.4, saturation: 0.9, erase: 0.3}
model: {name: medium, dim: 128}
loss: {margin: am, m: 0.2, scale: 16}
train:
  batch: 128
  steps: 5300
  optimizer: muon
  lr: 0.012
  weight_decay: 0.15
  warmup: 0.04
checkpoint: {every: 1000}
log: {every: 50, validate_every: 2000}
