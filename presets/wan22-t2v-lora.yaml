version: 1
description: Wan 2.2 text-to-video LoRA on both experts, on clips of 33 frames
model: wan22-t2v-a14b
flags: {train_unet: true, train_lora: true, cached_latents: true, unload_text_encoder: true}
dtypes: {frozen: bf16, trainable: fp32}
workload:
  resolution: [480, 832]
  frames: 33
  lora_rank: 16
  batch_size: 1
  optimizer: adamw
  gradient_checkpointing: true
  autocast: bf16
