# For scraped data that has not been cleaned: IResNet-50 and CosFace, with class sampling and interclass
# filtering at 0.4. That pair is what arcface_torch's authors report on with flipped and split labels.
# Add data.train=FOLDER. With a model at hand, `svface clean` is likely to gain more; this run gives a first one.
#
# Support vectors are off, because they would boost the wrong labels. It has not been trained at full scale here.
out: runs/noisy-r50
model: {name: r50, dim: 512}
loss: {margin: am, m: 0.4, scale: 64, t: 1, filter: 0.4}
head: {sample_rate: 0.1}
train:
  batch: 1024
  epochs: 20
  lr: 0.1
  momentum: 0.9
  weight_decay: 5e-4
  warmup: 0.1
  schedule: poly
  power: 1
  clip: 5
  reduce_dtype: float16
  compile: true
log: {validate_every: 2000}
