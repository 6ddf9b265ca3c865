version: 1
extends: flux-lora
description: FLUX.1-dev LoRA on a 24 GB card with 32 GB of RAM
phases:
  train:
    text_encoder: {device: released}
    transformer: {stream_blocks: 14}
  sample:
    text_encoder: {device: on_demand}
    transformer: {device: on_demand}
    vae: {device: on_demand}
