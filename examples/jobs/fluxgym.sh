#!/bin/bash
# A FLUX.1-dev LoRA, in the shape of the train.sh that fluxgym writes.
MODELS="${MODELS:-models}"
RANK=16

accelerate launch \
  --mixed_precision bf16 \
  --num_cpu_threads_per_process 1 \
  sd-scripts/flux_train_network.py \
  --pretrained_model_name_or_path "$MODELS/flux1-dev.safetensors" \
  --clip_l "$MODELS/clip_l.safetensors" \
  --t5xxl "$MODELS/t5xxl_fp16.safetensors" \
  --ae "$MODELS/ae.safetensors" \
  --dataset_config sd-scripts-dataset.toml \
  --network_module networks.lora_flux --network_dim $RANK --network_train_unet_only \
  --mixed_precision bf16 --sdpa --gradient_checkpointing \
  --optimizer_type AdamW8bit \
  --cache_latents_to_disk \
  --blocks_to_swap 4
