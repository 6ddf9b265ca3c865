version: 1
description: SD 1.5 textual inversion of new token embeddings
model: sd15
flags: {train_embedding: true, cached_latents: true}
dtypes: {frozen: bf16, trainable: fp32}
workload:
  resolution: 512
  batch_size: 1
  optimizer: adamw
  gradient_checkpointing: true
  autocast: bf16
