# WebFace42M (2,059,906 people) with IResNet-100 and CosFace: arcface_torch's wf42m_pfc02_r100 on its 8 GPUs
# of 128 images. Add data.train=FOLDER, and data.val=[lfw.bin,cfp_fp.bin,agedb_30.bin] with your paths.
# Its recipe for 16 GPUs is: train.batch=4096 train.lr=0.3 train.warmup=0.05
#
# Support vectors are off, as in the source. loss.t=1.2 turns them on; the rest is not tuned for that.
# The source multiplies in float16, and this in bfloat16 where the GPU has it.
# The batch stays 1,024 on any number of GPUs.
out: runs/webface42m-r100
seed: 2048
model: {name: r100, dim: 512}
loss: {margin: am, m: 0.4, scale: 64, t: 1}
head: {sample_rate: 0.2}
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
log: {validate_every: 10000}
