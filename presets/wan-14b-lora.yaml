version: 1
description: Wan 2.1 14B video LoRA, on clips of 33 frames
model: wan21-t2v-14b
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
