# The streamed blocks visit the card in optimizer.step(), so the loop may clip and accumulate. If it
# does neither, add step_in_backward: true to save them that trip.
version: 1
extends: sdxl-full
description: SDXL full fine-tune of the UNet on a 12 GB card with 48 GB of RAM
phases:
  train:
    unet: {stream_blocks: 54, stream_trainable: true}
    optimizer: {device: cpu}
  sample:
    text_encoder: {device: on_demand}
    unet: {device: on_demand}
    vae: {device: on_demand}
