# MS1MV3 (93,431 people) with IResNet-50 and ArcFace: arcface_torch's ms1mv3_r50 on its 8 GPUs of 128 images.
# Add data.train=FOLDER, and data.val=[lfw.bin,cfp_fp.bin,agedb_30.bin] with your paths.
#
# Support vectors are off, as in the source. loss.t=1.2 turns them on; the rest is not tuned for that.
# ArcFace is straight-through, as it is there. A run begun before that key existed resumes without it.
# The source multiplies in float16, and this in bfloat16 where the GPU has it.
# The batch stays 1,024 on any number of GPUs.
out: runs/ms1mv3-r50
seed: 2048
model: {name: r50, dim: 512}
loss: {margin: arc, m: 0.5, straight_through: true, scale: 64, t: 1}
head: {sample_rate: 1}
train:
  batch: 1024
  epochs: 20
  lr: 0.1
  momentum: 0.9
  weight_decay: 5e-4
  warmup: 0
  schedule: poly
  power: 1
  clip: 5
  reduce_dtype: float16
  compile: true
log: {validate_every: 2000}
