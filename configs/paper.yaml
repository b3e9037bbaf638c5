# The recipe of "Support Vector Guided Softmax Loss for Face Recognition" (Wang et al. 2018): SV-AM-Softmax
# with Attention-56. The paper trains on MS-Celeb-1M-v1c. Add data.train=FOLDER.
# docs/paper.md lists the overrides for each loss of its tables.
#
# The paper names no precision and no clipping, so this has float32 and none. train.precision=auto is faster.
# It adds one thing: svface's usual warm-up of 100 steps, against a collapse at the start. train.warmup=0 drops it.
out: runs/paper
data:
  augment: {flip: 0.5}
model: {name: attention56, dim: 512, side: 120, mean: 127.5, std: 128}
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
