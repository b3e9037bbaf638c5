# `webface42m-vit-b` with what won the study of time to accuracy: Muon, small crops first, and half the epochs.
# UNTRIED AT SCALE: that study had narrow networks and 28,000 faces, and the length and learning rate here are
# guesses. Compare with `webface42m-vit-b` before you rely on it. Add data.train=FOLDER.
out: runs/webface42m-vit-b-fast
seed: 2048
model: {name: vit_b_dp005_mask_005, dim: 512}
loss: {margin: am, m: 0.4, scale: 64, t: 1}
head: {sample_rate: 0.3}
resize: {sides: 63, until: 0.75}
train:
  batch: 24576
  accumulate: 12
  epochs: 20
  optimizer: muon
  lr: 1e-3
  weight_decay: 0.1
  warmup: 0.08
  schedule: poly
  power: 1
  clip: 5
  reduce_dtype: float16
  compile: true
