# A Qwen-Image LoRA for ai-toolkit, with only the settings that bear on memory.
job: extension
config:
  name: harbour-style
  process:
    - type: diffusion_trainer
      model:
        arch: qwen_image
        name_or_path: Qwen/Qwen-Image
        quantize: true
      network: {type: lora, linear: 16}
      datasets:
        - folder_path: datasets/harbour
          resolution: [768, 1024]
      train:
        batch_size: 1
        dtype: bf16
        optimizer: adamw8bit
      sample: {width: 1024, height: 1024}
