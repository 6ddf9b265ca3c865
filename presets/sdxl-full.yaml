version: 1
description: SDXL full fine-tune of the UNet, in fp32 under autocast
model: sdxl
flags: {train_unet: true, cached_latents: true, unload_text_encoder: true}
dtypes: {frozen: bf16, trainable: fp32}
workload:
  resolution: 1024
  batch_size: 1
  optimizer: adamw
  gradient_checkpointing: true
  autocast: bf16
