version: 1
extends: flux-lora-24gb
description: FLUX.1-dev LoRA on a 12 GB card with 32 GB of RAM
phases:
  train:
    text_encoder_2: {stream_blocks: 4}
    transformer: {stream_blocks: 43}
