# `ms1mv3-r50` with what won the study of time to accuracy: Muon, small crops first, and half the epochs.
# UNTRIED AT SCALE: that study had narrow networks and 28,000 faces, and the length and learning rate here are
# guesses. Compare with `ms1mv3-r50` before you rely on it. Add data.train=FOLDER.
out: runs/ms1mv3-r50-fast
seed: 2048
model: {name: r50, dim: 512}
loss: {margin: arc, m: 0.5, straight_through: true, scale: 64, t: 1}
head: {sample_rate: 1}
resize: {sides: 64, until: 0.75}
train:
  batch: 1024
  epochs: 10
  optimizer: muon
  lr: 3e-3
  momentum: 0.9
  weight_decay: 0.1
  warmup: 0.08
  schedule: poly
  power: 1
  clip: 5
  reduce_dtype: float16
  compile: true
log: {validate_every: 2000}
