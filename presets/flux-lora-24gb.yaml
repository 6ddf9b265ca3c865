# The trainer must pass loaders or use Placer.from_pretrained, and sample in the phases cache_text,
# denoise and decode, in turn.
version: 1
extends: flux-lora
description: FLUX.1-dev LoRA on a 24 GB card with 32 GB of RAM
phases:
  train:
    text_encoder: {device: released}
    transformer: {stream_blocks: 14}
  sample: null
