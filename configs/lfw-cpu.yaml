# SV-AM from scratch on about 10,000 real faces, in minutes on two CPU cores.
# With so few images, a low scale, strong weight decay and colour jitter matter most.
# The settings were chosen on 250 people held out from LFW's development-train split.
out: runs/lfw-cpu
data:
  augment: {crop: 0.93, brightness: 0.4, contrast: 0.4, saturation: 0.9, erase: 0.3}
model: {name: small, dim: 256, dropout: 0.1}
loss: {margin: am, m: 0.45, t: 1.2, t_ramp: 0.3, fixed: false, scale: 12}
train:
  batch: 128
  epochs: 40
  lr: 0.15
  weight_decay: 2e-3
  warmup: 0.08
checkpoint: {every: 500}
log: {every: 50, validate_every: 1000}
