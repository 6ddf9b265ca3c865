"""What narrows each shipped component: the keys that replace those of its config."""

_CLIP = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}
_CLIP |= {"num_attention_heads": 2, "projection_dim": 64, "vocab_size": 1000}
_T5 = {"d_model": 128, "d_ff": 160, "d_kv": 16, "num_heads": 4, "num_layers": 4, "vocab_size": 8000}
_VAE = {"block_out_channels": [8, 16, 32, 32], "norm_num_groups": 8, "layers_per_block": 1}
_VAE |= {"shift_factor": 0.0, "sample_size": 32}
_UNET = {"cross_attention_dim": 64, "norm_num_groups": 8, "layers_per_block": 1}
_XL = {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 112}
_SD3 = {"num_layers": 6, "num_attention_heads": 2, "caption_projection_dim": 128}
_SD3 |= {"joint_attention_dim": 128, "pooled_projection_dim": 128, "pos_embed_max_size": 64}
_WIDE = {"num_layers": 6, "num_attention_heads": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}
NARROWED = {
    **dict.fromkeys(("clip-l", "clip-l-projection", "clip-g"), _CLIP),
    **dict.fromkeys(("t5-xxl", "umt5-xxl"), _T5),
    **dict.fromkeys(("sd15-vae", "vae-4", "vae-16"), _VAE),
    **{name: {"base_dim": 8, "num_res_blocks": 1} for name in ("qwen-image-vae", "wan-vae")},
    "qwen2.5-vl-7b": {
        "text_config": {
            **{"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4},
            **{"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 1000},
            **{"rope_parameters": _ROPE, "bos_token_id": 0, "eos_token_id": 1},
        },
        "vision_config": {
            **{"depth": 2, "hidden_size": 32, "intermediate_size": 64},
            **{"num_heads": 2, "out_hidden_size": 64},
        },
    },
    "sd15-unet": {**_UNET, "block_out_channels": [32, 64, 64, 64], "attention_head_dim": 2},
    "sdxl-unet": {
        **_UNET | _XL,
        "cross_attention_dim": 128,
        "block_out_channels": [32, 64, 64],
        "attention_head_dim": [1, 2, 2],
        "transformer_layers_per_block": [1, 1, 2],
    },
    "sdxl-refiner-unet": {
        **_UNET | _XL,
        "block_out_channels": [32, 64, 64, 64],
        "attention_head_dim": [1, 2, 2, 2],
        "transformer_layers_per_block": 1,
    },
    "sd35-medium-transformer": {**_SD3, "dual_attention_layers": [0, 1, 2]},
    "sd35-large-transformer": _SD3,
    "flux1-dev-transformer": {
        **_WIDE,
        **{"num_layers": 3, "num_single_layers": 6},
        **{"joint_attention_dim": 128, "pooled_projection_dim": 64},
    },
    "qwen-image-transformer": {**_WIDE, "joint_attention_dim": 64},
    "wan21-1.3b-transformer": {**_WIDE, "ffn_dim": 512, "text_dim": 128, "rope_max_seq_len": 64},
}


# Rotary axes must add up to a head's width. A denoiser that reads several of its encoder's hidden
# states side by side is as many times wider.
_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
_LAYERS |= {"num_attention_heads": 2}
_LLM = {**_LAYERS, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 100}
_TOWER = {**_LAYERS, "num_hidden_layers": 2, "image_size": 56, "patch_size": 14}
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_FLUX2 = {**_HEADS, "num_layers": 2, "num_single_layers": 4, "axes_dims_rope": [4, 4, 4, 4]}
_FLUX2 |= {"joint_attention_dim": 3 * 32, "timestep_guidance_channels": 32}
_WAN = {**_HEADS, "num_layers": 4, "ffn_dim": 64, "text_dim": 128, "freq_dim": 32}
_WAN |= {"rope_max_seq_len": 64}
_CONNECTOR = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_CONNECTOR |= {"num_learnable_registers": 4}
_VOCODER = {"hidden_channels": 8, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}
NARROWED |= {
    "chroma-transformer": {
        **_HEADS,
        **{"num_layers": 2, "num_single_layers": 4, "axes_dims_rope": [4, 6, 6]},
        **{"joint_attention_dim": 128, "approximator_hidden_dim": 32, "approximator_layers": 2},
    },
    **{f"flux2-{size}-transformer": _FLUX2 for size in ("dev", "klein-4b", "klein-9b")},
    "flux2-dev-text_encoder": {
        "text_config": {**_LLM, "model_type": "mistral", "sliding_window": None},
        "vision_config": {**_TOWER, "model_type": "pixtral"},
    },
    **{f"{name}-text_encoder": _LLM for name in ("flux2-klein-4b", "flux2-klein-9b", "z-image")},
    "flux2-vae": {key: value for key, value in _VAE.items() if key != "shift_factor"},
    "z-image-transformer": {
        **{"dim": 32, "n_layers": 4, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 32},
        **{"axes_dims": [4, 6, 6], "axes_lens": [256, 64, 64]},
    },
    "krea2-transformer": {
        **_HEADS,
        **{"num_layers": 4, "num_key_value_heads": 1, "intermediate_size": 64},
        **{"axes_dims_rope": [4, 6, 6], "timestep_embed_dim": 32, "num_text_layers": 3},
        **{"text_hidden_dim": 32, "text_intermediate_size": 64},
        **{"text_num_attention_heads": 2, "text_num_key_value_heads": 2},
    },
    "krea2-text_encoder": {
        "text_config": {
            **_LLM,
            "rope_parameters": {**_ROPE, "mrope_section": [4, 2, 2], "mrope_interleaved": True},
        },
        "vision_config": {
            **{"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2},
            **{"out_hidden_size": 32, "deepstack_visual_indexes": [0, 1]},
            **{"patch_size": 4, "num_position_embeddings": 16},
        },
    },
    **{f"{name}-transformer": _WAN for name in ("wan-14b", "wan-14b-i2v", "wan22-ti2v-5b")},
    "wan22-ti2v-5b-vae": {
        **{"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1},
        **{"latents_mean": [0.5] * 48, "latents_std": [2.0] * 48},
    },
    "ltx-2.3-transformer": {
        **_HEADS,
        **{f"audio_{key}": value for key, value in _HEADS.items()},
        **{"num_layers": 4, "cross_attention_dim": 32, "audio_cross_attention_dim": 32},
        **{"in_channels": 16, "out_channels": 16, "audio_in_channels": 8, "audio_out_channels": 8},
    },
    "ltx-2.3-text_encoder": {
        "text_config": _LLM,
        "vision_config": {**_TOWER, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "ltx-2.3-connectors": {
        **{
            f"{kind}_connector_{k}": v for kind in ("video", "audio") for k, v in _CONNECTOR.items()
        },
        **{"caption_channels": 32, "text_proj_in_factor": 5},
        **{"video_hidden_dim": 32, "audio_hidden_dim": 32},
    },
    "ltx-2.3-vae": {
        **{"block_out_channels": [8, 16, 32, 32], "decoder_block_out_channels": [8, 16, 16, 32]},
        **{"layers_per_block": [1] * 5, "decoder_layers_per_block": [1] * 5, "latent_channels": 16},
    },
    "ltx-2.3-audio_vae": {
        **{"base_channels": 8, "num_res_blocks": 1, "latent_channels": 2, "mel_bins": 16},
    },
    "ltx-2.3-vocoder": {
        **_VOCODER,
        **{f"bwe_{key}": value for key, value in _VOCODER.items()},
        **{"in_channels": 32, "upsample_kernel_sizes": [4, 4], "upsample_factors": [2, 2]},
        **{"bwe_upsample_kernel_sizes": [7, 4], "bwe_upsample_factors": [3, 2]},
        **{"bwe_in_channels": 16, "num_mel_channels": 8},
        **{"filter_length": 8, "window_length": 8, "hop_length": 2},
    },
}

SMALL = {
    "sdxl-unet": {
        **NARROWED["sdxl-unet"],
        "block_out_channels": [8, 16],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
        "attention_head_dim": 1,
        "transformer_layers_per_block": 1,
    },
    **{
        name: NARROWED[name] | {"num_layers": 4}
        for name in ("sd35-medium-transformer", "qwen-image-transformer", "wan21-1.3b-transformer")
    },
    "t5-xxl": NARROWED["t5-xxl"],
}
