version: 1
description: LTX-2.3 LoRA for video with sound, on clips of 49 frames
model: ltx-2.3
roles: {connectors: text_encoder, audio_vae: vae, vocoder: vae}
flags: {train_unet: true, train_lora: true, cached_latents: true, unload_text_encoder: true}
dtypes: {frozen: bf16, trainable: fp32}
workload:
  resolution: [512, 768]
  frames: 49
  lora_rank: 16
  batch_size: 1
  optimizer: adamw
  gradient_checkpointing: true
  autocast: bf16
