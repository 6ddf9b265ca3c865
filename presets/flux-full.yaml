version: 1
description: FLUX.1-dev full fine-tune, in bf16 with Adafactor
model: flux1-dev
flags: {train_unet: true, cached_latents: true, unload_text_encoder: true}
dtypes: {frozen: bf16, trainable: bf16}
stochastic_rounding: true
workload:
  resolution: 1024
  batch_size: 1
  optimizer: adafactor
  gradient_checkpointing: true
