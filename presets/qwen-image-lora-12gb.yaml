version: 1
extends: qwen-image-lora
description: Qwen-Image LoRA on a 12 GB card with 16 GB of RAM, unquantised, from disk
workload: {apply: true}
phases:
  # No block is kept in RAM, which leaves it to the desktop and to the system's cache of the files.
  train:
    text_encoder: {stream_blocks: 32, disk_blocks: 32}
    transformer: {stream_blocks: 51, disk_blocks: 51}
  sample:
    text_encoder: {device: on_demand}
    transformer: {device: on_demand}
    vae: {device: on_demand}
