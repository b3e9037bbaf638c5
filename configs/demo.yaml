# What `svface demo` trains, on the synthetic faces that it renders.
out: runs/demo
model: {name: small, dim: 128}
loss: {margin: am, t: 1.2, t_ramp: 0.3, fixed: false, scale: 16}
train:
  batch: 128
  steps: 600
  lr: 0.1
  weight_decay: 5e-3
  warmup: 0.08
checkpoint: {every: 200}
log: {every: 50, validate_every: 200}
