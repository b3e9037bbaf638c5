# FaceBoxes with its published loss, for a short run on small crops. Its smallest anchor has a side of 32.
# The published run is data.crop=1024 train.optimizer=sgd train.lr=1e-3 train.weight_decay=5e-4 for 300 epochs.
out: runs/faceboxes
data: {crop: 320, least_face: 16}
model: {name: faceboxes}
loss: {box: smooth_l1}
train:
  batch: 32
  steps: 1500
  optimizer: muon
  lr: 8e-3
  weight_decay: 0.05
  warmup: 50
checkpoint: {every: 500}
log: {every: 50, validate_every: 500}
