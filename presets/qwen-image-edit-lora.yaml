version: 1
description: Qwen-Image-Edit LoRA, with one control image
model: qwen-image-edit-2509
flags: {train_unet: true, train_lora: true, cached_latents: true, unload_text_encoder: true}
dtypes: {frozen: bf16, trainable: fp32}
workload:
  resolution: 1024
  control_images: 1
  lora_rank: 16
  batch_size: 1
  optimizer: adamw
  gradient_checkpointing: true
  autocast: bf16
