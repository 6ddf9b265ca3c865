# Each block is stepped in backward. A loop that accumulates, clips or reads gradients is stopped.
version: 1
extends: flux-full
description: FLUX.1-dev full fine-tune on a 24 GB card with 32 GB of RAM
phases:
  train:
    text_encoder: {device: released}
    transformer: {stream_blocks: 14, stream_trainable: true}
    optimizer: {step_in_backward: true}
  sample:
    text_encoder: {device: on_demand}
    transformer: {device: on_demand}
    vae: {device: on_demand}
