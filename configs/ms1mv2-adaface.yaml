# AdaFace's recipe (Kim, Jain and Liu, 2022): its run_ir101_ms1mv2.sh, with its three augmentations.
# Add data.train=FOLDER, and data.val=[lfw.bin,cfp_fp.bin,agedb_30.bin] with your paths.
#
# Support vectors are off, as in the source. loss.t=1.2 turns them on; the rest is not tuned for that.
# The source trains on BGR, and leaves BatchNorm out of the weight decay. This takes RGB, and decays all.
# Its resizing also draws an area filter, and its contrast is about the image's mean, not mid-grey.
# CVLface's form of the margin is loss.straight_through=true.
out: runs/ms1mv2-adaface
data:
  augment: {blackout: 0.2, low_resolution: 0.2, jitter: 0.2, brightness: 0.5, contrast: 0.5, saturation: 0.5}
model: {name: ir101, dim: 512, dropout: 0.4}
loss: {margin: adaface, m: 0.4, h: 0.333, scale: 64, t: 1}
train:
  batch: 512
  epochs: 26
  lr: 0.1
  momentum: 0.9
  weight_decay: 5e-4
  schedule: step
  milestones: [0.461538, 0.769231, 0.923077]  # epochs 12, 20 and 24
  gamma: 0.1
  clip: 0
  reduce_dtype: float16
  compile: true
log: {validate_every: 2000}
