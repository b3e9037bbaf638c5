# SV-AM from scratch on about 10,000 real faces, in five minutes of one CPU core.
# With so few images, Muon, a low scale, strong weight decay and augmentation matter most.
# The settings were chosen on 250 people held out from LFW's development-train split.
out: runs/lfw-cpu
data:
  augment: {crop: 0.92, brightness: 0.4, contrast: 0.4, saturation: 0.9, erase: 0.3}
model: {name: medium, dim: 128}
loss: {margin: am, m: 0.2, scale: 16}
train:
  batch: 128
  epochs: 12
  optimizer: muon
  lr: 0.02
  weight_decay: 0.2
  warmup: 0.08
checkpoint: {every: 500}
log: {every: 50, validate_every: 1000}
