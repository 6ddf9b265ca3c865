"""The config values that change a result and no shape, against those of the published models."""

import functools
import json

import pytest
import torch

from placement.checkpoints.model_folder import ModelSpec
from placement.models.families import exact_specs, shipped_families, shipped_specs, shipped_table
from placement.runtime.modules.build import build, build_empty

CLIP_L = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "eos_token_id": 2}
CLIP_G = CLIP_L | {"hidden_act": "gelu"}
T5 = {"dense_act_fn": "gelu_new", "layer_norm_epsilon": 1e-6, "dropout_rate": 0.1}
T5 |= {"relative_attention_max_distance": 128}
QWEN3 = {"rms_norm_eps": 1e-6, "sliding_window": None, "eos_token_id": 151645}

SD_VAE = {"scaling_factor": 0.18215, "shift_factor": None, "force_upcast": True}
SDXL_VAE = SD_VAE | {"scaling_factor": 0.13025}
SD3_VAE = SD_VAE | {"scaling_factor": 1.5305, "shift_factor": 0.0609}
FLUX_VAE = SD_VAE | {"scaling_factor": 0.3611, "shift_factor": 0.1159}
FLUX2_VAE = {"batch_norm_eps": 1e-4}
WAN_VAE = {"latents_mean.0": -0.7571, "latents_mean.15": -0.2921}
WAN_VAE |= {"latents_std.0": 2.8184, "latents_std.15": 1.916}

SDXL_UNET = {"sample_size": 128, "flip_sin_to_cos": True, "freq_shift": 0, "norm_eps": 1e-5}
FLUX_DENOISER = {"axes_dims_rope": [16, 56, 56]}
FLUX2_DENOISER = {"axes_dims_rope": [32, 32, 32, 32], "rope_theta": 2000, "eps": 1e-6}
WAN_DENOISER = {"attention_head_dim": 128, "eps": 1e-6, "rope_max_seq_len": 1024}

SD3 = {"transformer": {"sample_size": 128, "attention_head_dim": 64}, "vae": SD3_VAE}
SD3 |= {"text_encoder": CLIP_L, "text_encoder_2": CLIP_G, "text_encoder_3": T5}
FLUX = {"transformer": FLUX_DENOISER, "text_encoder": CLIP_L, "text_encoder_2": T5, "vae": FLUX_VAE}
KLEIN = {"transformer": FLUX2_DENOISER, "text_encoder": QWEN3, "vae": FLUX2_VAE}
QWEN_IMAGE = {
    "transformer": {"axes_dims_rope": [16, 56, 56], "zero_cond_t": False},
    "text_encoder": {
        "text_config.rms_norm_eps": 1e-6,
        "text_config.rope_scaling.mrope_section": [16, 24, 24],
        "vision_config.tokens_per_second": 2,
        "vision_config.fullatt_block_indexes": [7, 15, 23, 31],
        "vision_start_token_id": 151652,
        "image_token_id": 151655,
    },
    "vae": WAN_VAE,
}
WAN = {"transformer": WAN_DENOISER, "text_encoder": T5, "vae": WAN_VAE}
PUBLISHED = {
    "sd15": {
        "unet": SDXL_UNET | {"sample_size": 64, "attention_head_dim": 8},
        "text_encoder": CLIP_L,
        "vae": SD_VAE,
    },
    "sdxl": {"unet": SDXL_UNET, "text_encoder": CLIP_L, "text_encoder_2": CLIP_G, "vae": SDXL_VAE},
    "sdxl-refiner": {"unet": SDXL_UNET, "text_encoder_2": CLIP_G, "vae": SDXL_VAE},
    "sd35-medium": SD3,
    "sd35-large": SD3,
    "flux1-dev": FLUX,
    "flux1-kontext": FLUX,
    "chroma": {"transformer": FLUX_DENOISER, "text_encoder": T5, "vae": FLUX_VAE},
    "flux2-dev": {
        "transformer": FLUX2_DENOISER,
        "text_encoder": {
            "text_config.rms_norm_eps": 1e-5,
            "text_config.sliding_window": None,
            "vision_config.hidden_act": "silu",
        },
        "vae": FLUX2_VAE,
    },
    "flux2-klein-4b": KLEIN,
    "flux2-klein-9b": KLEIN,
    "z-image": {
        "transformer": {"rope_theta": 256, "t_scale": 1000, "axes_dims": [32, 48, 48]},
        "text_encoder": QWEN3,
        "vae": FLUX_VAE,
    },
    "krea2": {
        "transformer": {"rope_theta": 1000, "norm_eps": 1e-5, "axes_dims_rope": [32, 48, 48]},
        "text_encoder": {
            "text_config.rms_norm_eps": 1e-6,
            "text_config.rope_scaling.mrope_section": [24, 20, 20],
            "vision_config.deepstack_visual_indexes": [5, 11, 17],
        },
        "vae": WAN_VAE,
    },
    "qwen-image": QWEN_IMAGE,
    "qwen-image-edit-2509": QWEN_IMAGE,
    "wan21-t2v-1.3b": WAN,
    "wan21-t2v-14b": WAN,
    "wan22-t2v-a14b": WAN | {"transformer_2": WAN_DENOISER},
    "wan22-i2v-a14b": WAN | {"transformer_2": WAN_DENOISER},
    "wan22-ti2v-5b": {
        **WAN,
        "vae": {
            **{"latents_mean.0": -0.2289, "latents_mean.47": -0.0667},
            **{"latents_std.0": 0.4765, "latents_std.47": 0.7744},
        },
    },
    "ltx-2.3": {
        "transformer": {
            "rope_type": "split",
            "rope_theta": 10000,
            "timestep_scale_multiplier": 1000,
            "cross_attn_timestep_scale_multiplier": 1000,
        },
        "text_encoder": {
            "text_config.query_pre_attn_scalar": 256,
            "text_config.sliding_window": 1024,
            "text_config.layer_types.4": "sliding_attention",
            "text_config.layer_types.5": "full_attention",
        },
        "connectors": {"rope_type": "split", "connector_rope_base_seq_len": 4096},
        "vae": {"decoder_causal": False, "decoder_spatial_padding_mode": "zeros"},
        "audio_vae": {"sample_rate": 16000, "causality_axis": "height"},
        "vocoder": {"final_act_fn": None, "output_sampling_rate": 48000},
    },
}
# For each rotary table of a language model: its base, and the factor that stretches it.
ROTARY = {
    "flux2-dev": [(1e9, 1)],
    "flux2-klein-4b": [(1e6, 1)],
    "flux2-klein-9b": [(1e6, 1)],
    "z-image": [(1e6, 1)],
    "krea2": [(5e6, 1)],
    "qwen-image": [(1e6, 1)],
    "ltx-2.3": [(1e6, 8), (1e4, 1)],
}


@functools.cache
def config_of_built(spec_as_json):
    """Several families have the same spec, which is then built once."""
    with torch.device("meta"):
        return build(ModelSpec(*json.loads(spec_as_json))).config


def value_at(config, path):
    for step in path.split("."):
        if step.isdigit():
            config = config[int(step)]
        else:
            config = config[step] if isinstance(config, dict) else getattr(config, step)
    return list(config) if isinstance(config, tuple) else config


@pytest.mark.parametrize("family", shipped_families())
def test_each_component_is_built_with_its_published_values(family):
    specs = exact_specs(shipped_families()[family])
    assert specs.keys() == PUBLISHED[family].keys()
    for name, expected in PUBLISHED[family].items():
        config = config_of_built(json.dumps(specs[name]))
        assert {path: value_at(config, path) for path in expected} == expected, name


@pytest.mark.parametrize("family", ROTARY)
def test_an_encoder_has_its_published_rotary_frequencies(family):
    """They are read from the model, as a config keeps a misspelt key that nothing uses."""
    encoder = build_empty(exact_specs(shipped_families()[family])["text_encoder"])
    tables = [
        buffer
        for name, buffer in encoder.named_buffers()
        if name.endswith("inv_freq") and "vis" not in name
    ]
    for base, factor in ROTARY[family]:
        exponents = torch.arange(len(tables[0])) / len(tables[0])
        expected = base**-exponents / factor
        assert any(torch.allclose(table, expected, atol=0) for table in tables)


def test_no_config_has_the_key_that_transformers_4_ignores():
    for family in shipped_families().values():
        assert "rope_parameters" not in json.dumps(exact_specs(family))


def test_a_familys_own_values_change_no_shape():
    for family in shipped_families().values():
        for name in family.values:
            with torch.device("meta"):
                model = build(exact_specs(family)[name])
            rows = shipped_table(family.components[name]).rows
            tensors = [*model.named_parameters(), *model.named_buffers()]
            assert {key: t.shape for key, t in tensors} == {row.name: row.shape for row in rows}


def test_an_unconfirmed_component_has_no_exact_spec():
    family = shipped_families()["sd15"]._replace(unconfirmed=("vae",))
    assert list(exact_specs(family)) == ["unet", "text_encoder"]


def test_changing_an_exact_spec_leaves_the_shipped_one_alone():
    exact_specs(shipped_families()["qwen-image"])["text_encoder"].config["text_config"].clear()
    assert shipped_specs()["qwen2.5-vl-7b"].config["text_config"]
