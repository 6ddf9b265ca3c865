version: 1
description: FLUX.2-dev LoRA, with latents and text cached
model: flux2-dev
flags: {train_unet: true, train_lora: true, cached_latents: true, unload_text_encoder: true}
dtypes: {frozen: bf16, trainable: fp32}
workload:
  resolution: 1024
  lora_rank: 16
  batch_size: 1
  optimizer: adamw
  gradient_checkpointing: true
  autocast: bf16
