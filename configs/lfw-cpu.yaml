# SV-AM from scratch on about 10,000 real faces, in minutes on two CPU cores.
# With so few images, a low scale and strong weight decay matter most.
out: runs/lfw-cpu
data:
  augment: {crop: 0.95, brightness: 0.2, contrast: 0.2, saturation: 0.3}
model: {name: small, dim: 128}
loss: {margin: am, t: 1.2, t_ramp: 0.3, scale: 16}
train:
  batch: 128
  epochs: 40
  lr: 0.1
  weight_decay: 5e-3
  warmup: 0.08
checkpoint: {every: 500}
log: {every: 50, validate_every: 1000}
