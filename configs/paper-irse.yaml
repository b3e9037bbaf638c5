# The second model of "Support Vector Guided Softmax Loss for Face Recognition": the `paper` preset with
# [3, 6, 2] attention modules of IR-SE blocks. The paper says no more of the network than that.
out: runs/paper-irse
data:
  augment: {flip: 0.5}
model: {name: attention_irse, dim: 512, side: 120, mean: 127.5, std: 128}
loss: {margin: am, scale: 30, t: 1.2, fixed: false}
head: {sample_rate: 1}
train:
  batch: 128
  steps: 240000
  lr: 0.1
  momentum: 0.9
  weight_decay: 5e-4
  schedule: step
  milestones: [100000, 160000, 220000]
  gamma: 0.1
  clip: 0
  precision: float32
  compile: true
