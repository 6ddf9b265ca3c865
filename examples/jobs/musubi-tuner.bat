@echo off
rem A Wan 2.1 LoRA for musubi-tuner: the two caches, and then the training.
set "MODELS=C:\models"
set "DATASET=%~dp0musubi-tuner-dataset.toml"
set RANK=16

python wan_cache_latents.py --dataset_config "%DATASET%" --vae "%MODELS%\wan_2.1_vae.safetensors"
python wan_cache_text_encoder_outputs.py --dataset_config "%DATASET%" --t5 "%MODELS%\umt5-xxl.pth"
if errorlevel 1 exit /b 1

accelerate launch --mixed_precision bf16 wan_train_network.py ^
  --task t2v-14B --dit "%MODELS%\wan2.1_t2v_14B_bf16.safetensors" ^
  --dataset_config "%DATASET%" ^
  --network_module networks.lora_wan --network_dim %RANK% ^
  --optimizer_type adamw8bit --gradient_checkpointing --sdpa
pause
