# The highest peak of allocated memory, in GiB, in runs of the real trainers on the null CUDA device.
# docs/measurements.md has the method. `tokens` is the captions' length, where they are not padded.
# A row's other keys are the arguments of a function in tests/job_files.py, or name a file here.

# The options of every job of sd-scripts and musubi-tuner, then those that go with its `model`.
usual: {mixed_precision: bf16, sdpa: true, gradient_checkpointing: true, optimizer_type: adamw8bit, network_dim: 16}
models:
  wan-t2v-14b-lora: {dit: wan2.1_t2v_14B_bf16.safetensors, task: t2v-14B, network_module: networks.lora_wan}
  wan-t2v-a14b-lora: {dit: wan2.1_t2v_14B_bf16.safetensors, task: t2v-A14B, network_module: networks.lora_wan}
  z-image-lora: {dit: z_image_bf16.safetensors, network_module: networks.lora_zimage}
  wan-t2v-1.3b-lora: {dit: wan2.1_t2v_1.3B_bf16.safetensors, task: t2v-1.3B, network_module: networks.lora_wan}
  qwen-image-lora: {dit: qwen_image_bf16.safetensors, network_module: networks.lora_qwen_image}
  flux2-klein-base-4b-lora: {dit: flux2-klein-4b.safetensors, model_version: klein-base-4b, network_module: networks.lora_flux_2}
  sd-xl-base-1.0-lora: {pretrained_model_name_or_path: sd_xl_base_1.0.safetensors, network_module: networks.lora}
  sd-xl-base-1.0: {pretrained_model_name_or_path: sd_xl_base_1.0.safetensors}
  flux1-dev-lora: {pretrained_model_name_or_path: flux1-dev.safetensors, ae: ae.safetensors, network_module: networks.lora_flux}
  flux2-klein-base-9b-lora: {dit: flux2-klein-9b.safetensors, model_version: klein-base-9b, network_module: networks.lora_flux_2}
  flux2-dev-lora: {dit: flux2-dev.safetensors, model_version: dev, network_module: networks.lora_flux_2}
  krea2-raw-lora: {dit: krea2_raw.safetensors, network_module: networks.lora_krea2}
  kontext-lora: {dit: kontext.safetensors, network_module: networks.lora_flux}
  z-image: {dit: z_image_bf16.safetensors}
  wan-t2v-1.3b: {dit: wan2.1_t2v_1.3B_bf16.safetensors, task: t2v-1.3B}
  flux2-klein-base-4b: {dit: flux2-klein-4b.safetensors, model_version: klein-base-4b}

runs:
  musubi-tuner:
    - {peak: 9.89, tokens: 128, model: wan-t2v-14b-lora, size: [832, 480], frames: 41, options: {blocks_to_swap: 36, gradient_checkpointing_cpu_offload: true}}
    - {peak: 14.08, tokens: 128, model: wan-t2v-a14b-lora, size: [832, 480], frames: 81, options: {blocks_to_swap: 38, gradient_checkpointing_cpu_offload: true, force_v2_1_time_embedding: true}}
    - {peak: 4.34, tokens: 128, model: z-image-lora, options: {blocks_to_swap: 27, fp8_llm: true}}
    - {peak: 5.93, tokens: 128, model: wan-t2v-1.3b-lora, size: [832, 480], frames: 33}
    - {peak: 17.65, tokens: 128, model: wan-t2v-1.3b-lora, size: 512, frames: 17, options: {gradient_checkpointing: false}}
    - {peak: 33.11, tokens: 128, model: wan-t2v-14b-lora, size: [640, 368], frames: 33}
    - {peak: 28.83, tokens: 128, model: wan-t2v-a14b-lora, size: [832, 480], frames: 33, options: {fp8_base: true, fp8_scaled: true}}
    - {peak: 13.51, tokens: 128, model: z-image-lora}
    - {peak: 6.38, tokens: 128, model: z-image-lora, options: {blocks_to_swap: 21}}
    - {peak: 18.36, tokens: 128, model: qwen-image-lora, options: {fp8_base: true, fp8_scaled: true, blocks_to_swap: 16}}
    - {peak: 9.16, model: flux2-klein-base-4b-lora}
    - {peak: 9.02, tokens: 128, model: wan-t2v-1.3b-lora, size: [640, 368], frames: 49, batch: 2, options: {network_dim: 64, optimizer_type: adamw}}
    - {peak: 11.54, tokens: 128, model: wan-t2v-14b-lora, options: {network_dim: 32, fp8_base: true, blocks_to_swap: 20}}
    - {peak: 20.12, tokens: 128, model: wan-t2v-a14b-lora, size: [640, 368], frames: 49, options: {fp8_base: true, blocks_to_swap: 30, dit_high_noise: wan2.1_t2v_14B_bf16.safetensors}}
    - {peak: 40.35, tokens: 128, model: wan-t2v-a14b-lora, size: [640, 368], frames: 17, options: {fp8_base: true, offload_inactive_dit: true, dit_high_noise: wan2.1_t2v_14B_bf16.safetensors}}
    - {peak: 12.88, tokens: 128, model: z-image-lora, size: 768, batch: 4, options: {network_dim: 32, fp8_base: true, fp8_scaled: true}}
    - {peak: 19.03, tokens: 128, model: z-image-lora, size: 512, options: {gradient_checkpointing: false}}
    - {peak: 7.13, tokens: 128, model: z-image-lora, size: 1328, options: {blocks_to_swap: 20, block_swap_h2d_only: true, gradient_checkpointing_cpu_offload: true}}
    - {peak: 11.52, tokens: 256, model: qwen-image-lora, size: 1328, batch: 2, options: {network_dim: 32, blocks_to_swap: 58}}
    - {peak: 7.56, tokens: 128, model: qwen-image-lora, options: {fp8_base: true, blocks_to_swap: 45, gradient_checkpointing_cpu_offload: true}}
    - {peak: 5.75, model: flux2-klein-base-4b-lora, batch: 2, options: {blocks_to_swap: 8, fp8_base: true, fp8_scaled: true}}
    - {peak: 13.39, model: flux2-klein-base-4b-lora, size: 512, options: {gradient_checkpointing: false}}
    - {peak: 6.1, tokens: 128, model: wan-t2v-14b-lora, size: [640, 368], frames: 33, options: {blocks_to_swap: 37, gradient_checkpointing_cpu_offload: true}}
    - {peak: 5.14, tokens: 128, model: wan-t2v-1.3b-lora, size: [832, 480], frames: 81, options: {gradient_checkpointing_cpu_offload: true, blocks_to_swap: 28}}
    - {peak: 16.4, tokens: 128, model: wan-t2v-a14b-lora, size: [832, 480], frames: 49, options: {blocks_to_swap: 36, gradient_checkpointing_cpu_offload: true}}
    - {peak: 14.55, tokens: 128, model: qwen-image-lora, size: 512, prompt: a cat --w 1024 --h 1024, options: {blocks_to_swap: 50}}
    - {peak: 13.5, tokens: 100, model: z-image-lora}
    - {peak: 13.77, tokens: 128, model: z-image-lora, batch: 2, options: {gradient_checkpointing_cpu_offload: true}}
    - {peak: 8.18, tokens: 128, model: z-image-lora, options: {fp8_base: true, fp8_scaled: true}}
    - {peak: 7.92, tokens: 128, model: z-image-lora, options: {fp8_base: true}}
    - {peak: 6.99, tokens: 128, model: wan-t2v-1.3b-lora, size: 512, options: {gradient_checkpointing: false, fp8_base: true}}
    - {peak: 15.97, tokens: 128, model: z-image, options: {network_module: networks.lokr, network_dim: 10000, network_args: [factor=4]}}
    - {peak: 4.15, tokens: 128, model: wan-t2v-1.3b, size: 512, frames: 17, options: {network_module: networks.loha}}
    - {peak: 20.38, model: flux2-klein-base-4b, size: 512, options: {network_module: networks.lokr, gradient_checkpointing: false}}
    - {peak: 8.25, tokens: 128, model: krea2-raw-lora, options: {network_dim: 32, optimizer_type: adamw, fp8_base: true, fp8_scaled: true, blocks_to_swap: 26}}
    - {peak: 22.18, model: kontext-lora, size: 512, options: {fp8_base: true}}
    - {peak: 5.25, model: kontext-lora, size: 768, options: {blocks_to_swap: 34}}
    - {peak: 7.6, model: flux2-klein-base-9b-lora, options: {blocks_to_swap: 16}}
    - {peak: 3.12, model: flux2-klein-base-4b-lora, options: {blocks_to_swap: 13, gradient_checkpointing_cpu_offload: true}}
    - {peak: 14.64, model: flux2-dev-lora, options: {blocks_to_swap: 29}}
    - {peak: 4.0, tokens: 128, model: z-image-lora, options: {blocks_to_swap: 28, use_pinned_memory_for_block_swap: true}}
    - {peak: 0.7, tokens: 128, model: wan-t2v-1.3b-lora, size: 512, options: {blocks_to_swap: 29, block_swap_h2d_only: true}}
    - {peak: 4.25, tokens: 128, model: wan-t2v-1.3b-lora, size: 512, options: {gradient_checkpointing: false, blocks_to_swap: 20}}
    - {peak: 9.53, tokens: 128, model: wan-t2v-1.3b-lora, size: [832, 480], frames: 33, prompt: a cat --w 832 --h 480 --f 33}
    - {peak: 9.84, tokens: 128, model: wan-t2v-1.3b-lora, size: 512, prompt: a cat --w 640 --h 640 --f 81}
    - {peak: 8.88, tokens: 128, model: z-image-lora, size: 512, prompt: a cat --w 1024 --h 1024, options: {blocks_to_swap: 20}}
    - {peak: 8.18, tokens: 128, model: wan-t2v-14b-lora, size: [640, 368], frames: 33, options: {blocks_to_swap: 38}}
    - {peak: 13.17, tokens: 128, model: wan-t2v-14b-lora, size: [832, 480], frames: 41, options: {blocks_to_swap: 31, gradient_checkpointing_cpu_offload: true}}
    - {peak: 20.65, tokens: 128, model: wan-t2v-a14b-lora, size: [832, 480], frames: 81, options: {force_v2_1_time_embedding: true, blocks_to_swap: 28, gradient_checkpointing_cpu_offload: true}}
    - {peak: 19.7, tokens: 128, model: wan-t2v-14b-lora, size: [832, 480], frames: 49, options: {network_dim: 32, fp8_base: true, blocks_to_swap: 30}}
    - {peak: 9.53, tokens: 128, model: wan-t2v-1.3b-lora, size: [832, 480], frames: 33, prompt: a cat --w 832 --h 480 --f 33}
    - {peak: 7.72, tokens: 128, model: wan-t2v-1.3b-lora, size: [832, 480], frames: 33, prompt: a cat --w 832 --h 480 --f 33, options: {blocks_to_swap: 21}}
    - {peak: 5.66, tokens: 128, model: wan-t2v-1.3b-lora, size: [832, 480], frames: 81, options: {blocks_to_swap: 22, gradient_checkpointing_cpu_offload: true}}
    - {peak: 5.7, tokens: 128, model: z-image-lora, options: {blocks_to_swap: 23}}
    - {peak: 9.18, tokens: 128, model: z-image-lora, batch: 4, options: {network_dim: 32, blocks_to_swap: 20, gradient_checkpointing_cpu_offload: true}}
    - {peak: 9.22, tokens: 128, model: z-image-lora, prompt: a cat --w 1024 --h 1024, options: {blocks_to_swap: 19}}
    - {peak: 5.33, tokens: 128, model: qwen-image-lora, options: {blocks_to_swap: 57}}
    - {peak: 16.46, tokens: 128, model: qwen-image-lora, size: 1328, prompt: a cat --w 1024 --h 1024, options: {blocks_to_swap: 47}}
    - {peak: 8.21, model: flux2-klein-base-9b-lora, batch: 2, options: {blocks_to_swap: 14, gradient_checkpointing_cpu_offload: true}}
    - {peak: 12.52, tokens: 256, model: krea2-raw-lora, options: {network_dim: 32, optimizer_type: adamw, blocks_to_swap: 21}}
    - {peak: 8.96, model: kontext-lora, options: {blocks_to_swap: 31}}
    - {peak: 21.61, tokens: 128, model: z-image, options: {optimizer_type: Adafactor, blocks_to_swap: 21, fused_backward_pass: true, optimizer_args: [relative_step=False, scale_parameter=False, warmup_init=False]}}
    - {peak: 7.99, tokens: 128, model: z-image, options: {optimizer_type: Adafactor, blocks_to_swap: 18, fused_backward_pass: true, optimizer_args: [relative_step=False, scale_parameter=False, warmup_init=False], full_bf16: true}}
    - {peak: 20.94, tokens: 128, model: z-image, options: {optimizer_type: Adafactor, blocks_to_swap: 22, fused_backward_pass: true, optimizer_args: [relative_step=False, scale_parameter=False, warmup_init=False]}}
    - {peak: 8.67, tokens: 128, model: z-image, options: {optimizer_type: Adafactor, blocks_to_swap: 16, fused_backward_pass: true, optimizer_args: [relative_step=False, scale_parameter=False, warmup_init=False], full_bf16: true}}
  sd-scripts:
    - {peak: 8.06, model: sd-xl-base-1.0-lora, options: {network_dim: 32, cache_latents: true}}
    - {peak: 8.68, model: sd-xl-base-1.0-lora, prompt: a cat --w 1024 --h 1024, options: {network_dim: 32, cache_latents: true, no_half_vae: true, network_train_unet_only: true, cache_text_encoder_outputs: true}}
    - {peak: 16.05, model: sd-xl-base-1.0, options: {optimizer_type: Adafactor, cache_latents: true, fused_backward_pass: true, optimizer_args: [scale_parameter=False, relative_step=False, warmup_init=False], cache_text_encoder_outputs: true}}
    - {peak: 14.5, model: flux1-dev-lora, options: {t5xxl: t5xxl_fp16.safetensors, network_train_unet_only: true, cache_latents: true, fp8_base: true, cache_text_encoder_outputs: true}}
    - {peak: 9.41, model: flux1-dev-lora, options: {t5xxl: t5xxl_fp16.safetensors, network_train_unet_only: true, cache_latents: true, blocks_to_swap: 29, cache_text_encoder_outputs: true}}
    - {peak: 8.08, model: sd-xl-base-1.0-lora, batch: 4, prompt: a cat --w 1024 --h 1024, options: {network_dim: 32, optimizer_type: AdamW, cache_latents: true, fp8_base: true}}
    - {peak: 12.38, model: sd-xl-base-1.0-lora, size: 768, options: {network_dim: 32, gradient_checkpointing: false, cache_latents: false}}
    - {peak: 19.3, model: sd-xl-base-1.0, batch: 2, options: {cache_latents: true, full_bf16: true, train_text_encoder: true}}
    - {peak: 26.08, model: sd-xl-base-1.0, prompt: a cat --w 1024 --h 1024, options: {cache_latents: true}}
    - {peak: 15.79, model: flux1-dev-lora, size: 512, batch: 2, prompt: a cat --w 1024 --h 1024, options: {t5xxl: t5xxl_fp16.safetensors, network_train_unet_only: false, cache_latents: true, fp8_base: true, cache_text_encoder_outputs: true}}
    - {peak: 13.11, model: flux1-dev-lora, size: 768, options: {t5xxl: t5xxl_fp16.safetensors, network_train_unet_only: true, cache_latents: false, fp8_base: true, blocks_to_swap: 18}}
    - {peak: 5.25, model: flux1-dev-lora, prompt: a cat --w 1024 --h 1024, options: {t5xxl: t5xxl_fp8_e4m3fn.safetensors, network_train_unet_only: true, cache_latents: true, fp8_base: true, blocks_to_swap: 35, cache_text_encoder_outputs: true}}
    - {peak: 6.45, model: sd-xl-base-1.0, options: {network_module: lycoris.kohya, network_dim: 100000, cache_latents: true, network_args: [algo=lokr, factor=6], network_train_unet_only: true, cache_text_encoder_outputs: true}}
    - {peak: 15.38, model: sd-xl-base-1.0, size: 768, options: {network_module: lycoris.kohya, network_dim: 32, gradient_checkpointing: false, cache_latents: true, network_args: [algo=loha], network_train_unet_only: true, cache_text_encoder_outputs: true}}
    - {peak: 6.25, model: sd-xl-base-1.0-lora, options: {network_dim: 32, cache_latents: true, network_args: [conv_dim=16], network_train_unet_only: true, cache_text_encoder_outputs: true}}
    - {peak: 5.67, model: sd-xl-base-1.0-lora, options: {network_dim: 32, optimizer_type: AdamW, cache_latents: true, optimizer_args: [fused=True], fp8_base: true}}
    - {peak: 10.48, model: sd-xl-base-1.0-lora, batch: 4, prompt: a cat --w 1024 --h 1024, options: {network_dim: 32, cache_latents: true}}
    - {peak: 8.31, model: sd-xl-base-1.0, options: {optimizer_type: Adafactor, cache_latents: true, fused_backward_pass: true, optimizer_args: [relative_step=False, scale_parameter=False, warmup_init=False], full_bf16: true}}
    - {peak: 9.58, model: flux1-dev-lora, options: {t5xxl: t5xxl_fp16.safetensors, network_train_unet_only: true, cache_latents: true, cache_text_encoder_outputs: true, blocks_to_swap: 27}}
    - {peak: 13.15, model: flux1-dev-lora, prompt: a cat --w 1024 --h 1024, options: {t5xxl: t5xxl_fp16.safetensors, network_train_unet_only: false, cache_latents: true, fp8_base: true, cache_text_encoder_outputs: true, blocks_to_swap: 9}}
    - {peak: 5.43, model: flux1-dev-lora, size: 512, options: {t5xxl: t5xxl_fp8_e4m3fn.safetensors, network_train_unet_only: true, cache_latents: true, cache_text_encoder_outputs: true, blocks_to_swap: 26, fp8_base: true}}
  ai-toolkit:
    - {peak: 27.56, tokens: 32, model: {arch: qwen_image, quantize: true}, train: {cache_text_embeddings: true}, samples: true}
    - {peak: 13.3, tokens: 32, model: {arch: zimage, quantize: true, quantize_te: true}, samples: true}
    - {peak: 10.63, tokens: 32, model: {arch: zimage, quantize: true, quantize_te: true}, train: {cache_text_embeddings: true}, samples: true}
    - {peak: 19.44, tokens: 32, model: {arch: zimage}, train: {cache_text_embeddings: true}, samples: true}
    - {peak: 22.6, model: {arch: flux, quantize: true}}
    - {peak: 12.17, tokens: 32, model: {arch: qwen_image, layer_offloading: true, layer_offloading_transformer_percent: 0.6, quantize: true}, train: {cache_text_embeddings: true}, samples: true}
    - {peak: 10.63, tokens: 32, model: {arch: zimage, low_vram: true, quantize: true, quantize_te: true}, train: {cache_text_embeddings: true}, samples: true}
    - {peak: 12.88, tokens: 32, model: {arch: zimage, layer_offloading: true, layer_offloading_transformer_percent: 0.5, low_vram: true}, train: {batch_size: 2}, samples: true}
    - {peak: 27.56, tokens: 32, model: {arch: qwen_image, low_vram: true, quantize: true}, train: {cache_text_embeddings: true}, samples: true}
    - {peak: 31.77, model: {arch: flux}, train: {cache_text_embeddings: true}, size: 768, samples: true}
    - {peak: 17.72, tokens: 32, model: {arch: zimage, layer_offloading: true, layer_offloading_text_encoder_percent: 0.25, layer_offloading_transformer_percent: 0}, train: {cache_text_embeddings: true}, samples: true}
    - {peak: 4.52, tokens: 32, model: {arch: zimage, layer_offloading: true, layer_offloading_transformer_percent: 0.9}, train: {cache_text_embeddings: true}}
    - {peak: 11.5, tokens: 32, model: {arch: qwen_image, layer_offloading: true, layer_offloading_transformer_percent: 0.65, quantize: true}, train: {cache_text_embeddings: true}, samples: true}
    - {peak: 10.63, tokens: 32, model: {arch: zimage, quantize: true}, train: {cache_text_embeddings: true}, samples: true}
    - {peak: 22.6, model: {arch: flux, quantize: true}, samples: true}
  OneTrainer:
    - {peak: 5.89, file: onetrainer-flux-fit8.json}
    - {peak: 16.39, file: onetrainer-flux-nf4.json}
    - {peak: 5.92, file: onetrainer-flux-offloaded.json}
    - {peak: 13.23, tokens: 256, file: onetrainer-qwen-image-16gb.json}
    - {peak: 7.28, file: onetrainer-sdxl-lora.json}
    - {peak: 14.51, tokens: 128, file: onetrainer-z-image.json}
    - {peak: 2.29, tokens: 128, file: onetrainer-z-image-all-offloaded.json}
    - {peak: 10.45, tokens: 128, file: onetrainer-z-image-fine-tune.json}
    - {peak: 5.88, tokens: 128, file: onetrainer-z-image-fp8.json}
    - {peak: 14.38, tokens: 128, file: onetrainer-z-image-lokr.json}
    - {peak: 8.57, tokens: 240, file: onetrainer-z-image-tune-fit12.json}
  SimpleTuner:
    - {peak: 12.6, file: simpletuner-flux-fit16.json}
    - {peak: 22.63, file: simpletuner-flux-int8.json}
    - {peak: 14.64, file: simpletuner-flux-ramtorch.json}
    - {peak: 10.02, file: simpletuner-flux-ramtorch-all.json}
    - {peak: 23.86, file: simpletuner-flux-swap.json}
    - {peak: 23.33, file: simpletuner-qwen-image-int8.json}
    - {peak: 7.78, file: simpletuner-sdxl.json}
    - {peak: 14.42, tokens: 128, file: simpletuner-z-image.json}
    - {peak: 5.26, tokens: 240, file: simpletuner-z-image-fit8.json}
    - {peak: 14.44, tokens: 128, file: simpletuner-z-image-lokr.json}
    - {peak: 8.42, tokens: 128, file: simpletuner-z-image-lokr-ramtorch.json}
    - {peak: 5.58, tokens: 128, file: simpletuner-z-image-ramtorch.json}
    - {peak: 5.7, tokens: 128, file: simpletuner-z-image-torchao.json}

# The figures in placement/jobs/kohya/networks.py, and those for plain attention, come from these.
fitted:
  - {peak: 3.6, tokens: 128, model: wan-t2v-1.3b-lora, options: {network_dim: 1}}
  - {peak: 6.34, tokens: 128, model: wan-t2v-1.3b-lora, size: 2048, options: {network_dim: 1}}
  - {peak: 5.81, tokens: 128, model: wan-t2v-1.3b-lora, size: 512, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 9.54, tokens: 128, model: wan-t2v-1.3b-lora, size: 768, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 29.7, tokens: 128, model: wan-t2v-14b-lora, options: {network_dim: 1}}
  - {peak: 38.49, tokens: 128, model: wan-t2v-14b-lora, size: 2048, options: {network_dim: 1}}
  - {peak: 38.0, tokens: 128, model: wan-t2v-14b-lora, size: 512, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 51.08, tokens: 128, model: wan-t2v-14b-lora, size: 768, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 30.79, tokens: 128, model: wan-t2v-a14b-lora, options: {network_dim: 1}}
  - {peak: 42.87, tokens: 128, model: wan-t2v-a14b-lora, size: 2048, options: {network_dim: 1}}
  - {peak: 44.41, tokens: 128, model: wan-t2v-a14b-lora, size: 512, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 65.56, tokens: 128, model: wan-t2v-a14b-lora, size: 768, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 13.33, tokens: 128, model: z-image-lora, options: {network_dim: 1}}
  - {peak: 18.37, tokens: 128, model: z-image-lora, size: 2048, options: {network_dim: 1}}
  - {peak: 18.78, tokens: 128, model: z-image-lora, size: 512, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 26.9, tokens: 128, model: z-image-lora, size: 768, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 40.63, tokens: 128, model: qwen-image-lora, options: {network_dim: 1}}
  - {peak: 47.9, tokens: 128, model: qwen-image-lora, size: 2048, options: {network_dim: 1}}
  - {peak: 51.03, tokens: 128, model: qwen-image-lora, size: 512, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 65.48, tokens: 128, model: qwen-image-lora, size: 768, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 9.04, model: flux2-klein-base-4b-lora, options: {network_dim: 1}}
  - {peak: 13.79, model: flux2-klein-base-4b-lora, size: 2048, options: {network_dim: 1}}
  - {peak: 13.23, model: flux2-klein-base-4b-lora, size: 512, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 18.12, model: flux2-klein-base-4b-lora, size: 768, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 19.57, model: flux2-klein-base-9b-lora, options: {network_dim: 1}}
  - {peak: 26.55, model: flux2-klein-base-9b-lora, size: 2048, options: {network_dim: 1}}
  - {peak: 27.03, model: flux2-klein-base-9b-lora, size: 512, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 35.39, model: flux2-klein-base-9b-lora, size: 768, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 65.27, model: flux2-dev-lora, options: {network_dim: 1}}
  - {peak: 79.09, model: flux2-dev-lora, size: 2048, options: {network_dim: 1}}
  - {peak: 86.17, model: flux2-dev-lora, size: 512, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 108.02, model: flux2-dev-lora, size: 768, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 27.62, tokens: 128, model: krea2-raw-lora, options: {network_dim: 1}}
  - {peak: 36.57, tokens: 128, model: krea2-raw-lora, size: 2048, options: {network_dim: 1}}
  - {peak: 36.63, tokens: 128, model: krea2-raw-lora, size: 512, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 48.69, tokens: 128, model: krea2-raw-lora, size: 768, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 23.59, model: kontext-lora, size: 512, options: {network_dim: 1}}
  - {peak: 26.87, model: kontext-lora, options: {network_dim: 1}}
  - {peak: 29.77, model: kontext-lora, size: 256, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 34.56, model: kontext-lora, size: 384, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 17.03, tokens: 128, model: z-image-lora, batch: 2, options: {network_dim: 1}}
  - {peak: 27.63, tokens: 128, model: z-image-lora, size: 512, batch: 2, options: {network_dim: 1, gradient_checkpointing: false}}
  - {peak: 27.9, model: flux1-dev-lora, batch: 2, options: {t5xxl: t5xxl_fp16.safetensors, network_dim: 64, network_train_unet_only: true, cache_latents: true, cpu_offload_checkpointing: true, cache_text_encoder_outputs: true}}
  - {peak: 8.46, model: sd-xl-base-1.0-lora, options: {network_dim: 32, cache_latents: true, sdpa: false, network_train_unet_only: true, cache_text_encoder_outputs: true}}
  - {peak: 15.98, model: sd-xl-base-1.0-lora, size: 768, options: {network_dim: 32, gradient_checkpointing: false, cache_latents: true, sdpa: false, network_train_unet_only: true, cache_text_encoder_outputs: true}}
