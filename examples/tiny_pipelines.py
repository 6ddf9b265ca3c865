"""Tiny pipelines with random weights, so that the examples run on any machine with no download."""

import json
import string
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers


def tokenizer():
    """One token per letter."""
    letters = [*string.ascii_lowercase, *(f"{c}</w>" for c in string.ascii_lowercase)]
    vocab = {token: i for i, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    # Files are the one way in that transformers 4 and 5 have in common.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps(vocab))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=16)


def _clip(cls=transformers.CLIPTextModel):
    config = transformers.CLIPTextConfig(
        vocab_size=54,
        hidden_size=32,
        intermediate_size=64,
        projection_dim=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=16,
        bos_token_id=52,
        eos_token_id=53,
    )
    return cls(config).eval()


def _vae():
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        shift_factor=0.0,
    )


def _unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        **options,
    )


def _scheduler():
    return diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)


def stable_diffusion():
    torch.manual_seed(0)
    return diffusers.StableDiffusionPipeline(
        vae=_vae(),
        text_encoder=_clip(),
        tokenizer=tokenizer(),
        unet=_unet(cross_attention_dim=32),
        scheduler=_scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def sdxl():
    torch.manual_seed(0)
    added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 56}
    return diffusers.StableDiffusionXLPipeline(
        vae=_vae(),
        text_encoder=_clip(),
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        unet=_unet(cross_attention_dim=64, addition_embed_type="text_time", **added),
        scheduler=_scheduler(),
    )


def flux():
    torch.manual_seed(0)
    t5 = transformers.T5Config(vocab_size=54, d_model=32, d_ff=64, d_kv=8, num_layers=2)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=4,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
        guidance_embeds=True,
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(),
        text_encoder=_clip(),
        tokenizer=tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=tokenizer(),
        transformer=transformer,
    )


def wan():
    """With two experts, as Wan 2.2 has."""
    torch.manual_seed(0)
    umt5 = transformers.UMT5Config(vocab_size=54, d_model=32, d_ff=64, d_kv=8, num_layers=2)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "ffn_dim": 192, "num_layers": 6}
    sizes |= {"text_dim": 32, "freq_dim": 32, "rope_max_seq_len": 32}
    return diffusers.WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(umt5).eval(),
        vae=diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(**sizes),
        transformer_2=diffusers.WanTransformer3DModel(**sizes),
        boundary_ratio=0.6,
    )


BY_NAME = {"sd": stable_diffusion, "sdxl": sdxl, "flux": flux, "wan": wan}
