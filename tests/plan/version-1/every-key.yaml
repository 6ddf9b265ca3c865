# Every key of format version 1. Users have stored files like this one: it must always open.
version: 1
extends: sdxl-lora
description: SDXL LoRA on a 12 GB card, café edition
model: sdxl
device: cuda:1
flags: {train_unet: true, train_lora: true, cached_latents: true, unload_text_encoder: true}
dtypes: {frozen: bf16, trainable: fp32, vae: fp32}
workload:
  resolution: [768, 1024]
  frames: 1
  batch_size: 2
  text_tokens: 77
  lora_rank: 8
  lora_targets: attention
  lora_dropout: 0.0
  optimizer: adamw8bit
  ema: true
  gradient_checkpointing: true
  autocast: bf16
  quantize: {text_encoder: fp8}
  processes: 2
phases:
  train:
    text_encoder: {device: released}
    unet: {stream_blocks: 12, offload_activations: true, trainable: [lora]}
  denoise:
    optimizer: {device: cpu}
  validate:
    vae: {device: accelerator, training: false, requires_grad: false}
  sample: null
