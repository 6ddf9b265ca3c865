# An SDXL LoRA for sd-scripts, with its settings at the top.
$model = "C:\models\sd_xl_base_1.0.safetensors"
$rank = 16
$batch_size = 4
$checkpointing = $false

$options = @("--sdpa", "--cache_latents", "--network_train_unet_only")
if ($checkpointing) {
  $options += "--gradient_checkpointing"
}

accelerate launch sdxl_train_network.py `
  --pretrained_model_name_or_path=$model --train_data_dir "datasets\harbour" `
  --resolution "1024,1024" --train_batch_size $batch_size `
  --network_module networks.lora --network_dim $rank `
  --mixed_precision bf16 --optimizer_type AdamW8bit `
  $options
