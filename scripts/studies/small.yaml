# The recipe of the studies of wrong labels and distillation: `small`, with Muon and the paper's boost.
data:
  augment: {brightness: 0.4, contrast: 0.4, saturation: 0.9}
model: {name: small, dim: 128}
loss: {margin: am, m: 0.3, t: 1.2, t_ramp: 0.3, fixed: false, scale: 16}
train:
  batch: 128
  steps: 4500
  optimizer: muon
  zero: 0
  lr: 0.01
  weight_decay: 0.1
  warmup: 0.08
checkpoint: {every: 1000}
log: {every: 50, validate_every: 1500}
