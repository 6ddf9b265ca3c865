version: 1
description: Z-Image or Z-Image-Turbo LoRA, with latents and text cached
model: z-image
flags: {train_unet: true, train_lora: true, cached_latents: true, unload_text_encoder: true}
dtypes: {frozen: bf16, trainable: fp32}
workload:
  resolution: 1024
  lora_rank: 16
  batch_size: 1
  optimizer: adamw
  gradient_checkpointing: true
  autocast: bf16
phases:
  sample:    # With all three on the card at once, decoding would not fit in 24 GB.
    text_encoder: {device: on_demand}
    vae: {device: on_demand}
