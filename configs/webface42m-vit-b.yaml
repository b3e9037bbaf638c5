# WebFace42M with ViT-B, CosFace and AdamW: arcface_torch's wf42m_pfc03_40epoch_8gpu_vit_b, on its 8 GPUs of
# 256 images. Add data.train=FOLDER. On 96 GPUs, set train.accumulate=1.
#
# Support vectors are off, as in the source. Unlike the source, it multiplies in bfloat16 where the GPU has it,
# averages the micro-batches instead of adding them, and leaves unsampled centres as they are.
# The source clips the sum of its 12 micro-batches at 5, which here is train.clip=0.417.
out: runs/webface42m-vit-b
seed: 2048
model: {name: vit_b_dp005_mask_005, dim: 512}
loss: {margin: am, m: 0.4, scale: 64, t: 1}
head: {sample_rate: 0.3}
train:
  batch: 24576
  accumulate: 12
  epochs: 40
  optimizer: adamw
  lr: 1e-3
  weight_decay: 0.1
  warmup: 0.1
  schedule: poly
  power: 1
  clip: 5
  reduce_dtype: float16
  compile: true
