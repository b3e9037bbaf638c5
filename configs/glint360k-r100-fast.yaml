# `glint360k-r100` with what won the study of time to accuracy: Muon, small crops first, and half the epochs.
# UNTRIED AT SCALE: that study had narrow networks and 28,000 faces, and the length and learning rate here are
# guesses. Compare with `glint360k-r100` before you rely on it. Add data.train=FOLDER.
out: runs/glint360k-r100-fast
seed: 2048
model: {name: r100, dim: 512}
loss: {margin: am, m: 0.4, scale: 64, t: 1}
head: {sample_rate: 0.1}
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
