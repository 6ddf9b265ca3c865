"""Denoisers and autoencoders that ship no table, against what plain PyTorch does with them."""

import copy

import diffusers
import narrow
import pytest
import torch
import try_denoisers
from peft import LoraConfig, inject_adapter_in_model
from planning import estimate
from support import LORA, allocated
from torch.nn import functional

from placement import Plan, PlanError
from placement.checkpoints.model_folder import ModelSpec
from placement.estimate.tracing.calls import denoisers
from placement.estimate.tracing.describe import describe
from placement.estimate.tracing.trace import trace
from placement.models.lora import lora_layers
from placement.models.trace_settings import NotTraced, Sizes, TraceSettings
from placement.runtime.modules.build import build

STEP = TraceSettings(task="train", half=False, trainable=("lora",), lora=("attention",), gpu=False)
BATCH, FRAMES, SIDE, TOKENS, WIDTH, RANK = 2, 3, 16, 24, 32, 4
USUAL_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]
SMALL = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}


def spec_of(name, **config):
    if not hasattr(diffusers, name):
        pytest.skip(f"this diffusers has no {name}")
    return ModelSpec("diffusers", name, config)


def text(length=TOKENS):
    return torch.randn(BATCH, length, WIDTH)


def mask(length=TOKENS):
    return torch.ones(BATCH, length, dtype=torch.bool)


def cogvideox():
    config = {"text_embed_dim": WIDTH, "time_embed_dim": 8, "in_channels": 4, "out_channels": 4}
    config |= {"use_rotary_positional_embeddings": True, **SMALL}
    return spec_of("CogVideoXTransformer3DModel", **config), {
        "hidden_states": torch.randn(BATCH, FRAMES, 4, SIDE, SIDE),
        "encoder_hidden_states": text(),
        "timestep": torch.ones(BATCH),
        "image_rotary_emb": tuple(torch.ones(FRAMES * 8 * 8, 16) for _ in range(2)),
    }


def ltx():
    config = {"caption_channels": WIDTH, "cross_attention_dim": 32, "in_channels": 8}
    return spec_of("LTXVideoTransformer3DModel", out_channels=8, **config, **SMALL), {
        "hidden_states": torch.randn(BATCH, FRAMES * SIDE * SIDE, 8),
        "encoder_hidden_states": text(),
        "timestep": torch.ones(BATCH),
        "encoder_attention_mask": mask(),
        **{"num_frames": FRAMES, "height": SIDE, "width": SIDE},
    }


def mochi():
    """It turns autocast off for its rotations, and picks its caption's tokens by their mask."""
    config = {"text_embed_dim": WIDTH, "pooled_projection_dim": 16, "time_embed_dim": 8}
    return spec_of("MochiTransformer3DModel", **config, **SMALL), {
        "hidden_states": torch.randn(BATCH, 12, FRAMES, SIDE, SIDE),
        "encoder_hidden_states": text(),
        "timestep": torch.ones(BATCH),
        "encoder_attention_mask": mask(),
    }


def hunyuan_image():
    """Its second caption is optional, and it sorts both by masks of the same length."""
    config = {"text_embed_dim": WIDTH, "text_embed_2_dim": WIDTH, "rope_axes_dim": [8, 8]}
    config |= {"num_single_layers": 1, "num_refiner_layers": 1, **SMALL}
    return spec_of("HunyuanImageTransformer2DModel", **config), {
        "hidden_states": torch.randn(BATCH, 64, SIDE, SIDE),
        "timestep": torch.ones(BATCH),
        "encoder_hidden_states": text(),
        "encoder_attention_mask": mask(),
        "encoder_hidden_states_2": text(128),
        "encoder_attention_mask_2": mask(128),
    }


def hidream():
    """Its router chooses among experts by values that a trace does not have."""
    config = {"patch_size": 2, "in_channels": 4, "caption_channels": [WIDTH, WIDTH]}
    config |= {"axes_dims_rope": [8, 4, 4], "llama_layers": [0, 1, 2], "text_emb_dim": 8}
    return spec_of("HiDreamImageTransformer2DModel", num_single_layers=1, **config, **SMALL), {
        "hidden_states": torch.randn(BATCH, 4, SIDE, SIDE),
        "timesteps": torch.ones(BATCH),
        "encoder_hidden_states_t5": text(),
        "encoder_hidden_states_llama3": torch.stack([text()] * 3),
        "pooled_embeds": torch.randn(BATCH, 8),
    }


def peak_of_a_step(model, inputs, device):
    """The bytes beyond the weights, with the clean latents and the noise that a trainer holds."""
    before = allocated()
    torch.accelerator.reset_peak_memory_stats()
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(device), inputs)
    _latents, noise = (torch.zeros_like(inputs["hidden_states"]) for _ in range(2))
    (prediction,) = model(**inputs, return_dict=False)
    target = noise if noise.shape == prediction.shape else torch.zeros_like(prediction)
    functional.mse_loss(prediction, target).backward()
    return torch.accelerator.max_memory_allocated() - before


@pytest.mark.filterwarnings("ignore:.*autocast")
@pytest.mark.parametrize("case", [cogvideox, ltx, mochi, hunyuan_image, hidream])
def test_a_traced_step_takes_what_a_real_one_does(sim, case):
    torch.manual_seed(0)
    spec, inputs = case()
    table = describe(spec)
    sizes = Sizes(BATCH, SIDE, SIDE, FRAMES if table.geometry.video else 1, TOKENS, RANK)
    traced = trace(spec, table.rows, STEP, sizes)
    lora = LoraConfig(r=RANK, target_modules=USUAL_TARGETS)
    model = inject_adapter_in_model(lora, build(spec)).train().to(sim)
    assert traced.resident.peak == pytest.approx(peak_of_a_step(model, inputs, sim), rel=0.03)
    assert not traced.reads_values


@pytest.mark.parametrize(
    ("name", "block", "layers"),
    [
        ("JoyImageEditTransformer3DModel", "double_blocks.0.attn.", "img_attn_qkv img_attn_proj"),
        ("PRXTransformer2DModel", "blocks.0.attention.", "img_qkv_proj txt_kv_proj to_out.0"),
        (
            "Kandinsky5Transformer3DModel",
            "text_transformer_blocks.0.",
            "self_attention.to_query self_attention.to_key self_attention.to_value "
            "self_attention.out_layer",
        ),
    ],
)
def test_attention_names_fused_and_oddly_named_projections(name, block, layers):
    rows = describe(try_denoisers.cut_spec(spec_of(name).class_name)).rows
    found = {row.name for row in lora_layers(rows, ["attention"]) if row.name.startswith(block)}
    assert found == {f"{block}{layer}.weight" for layer in layers.split()}


AUTOENCODERS = {
    "AutoencoderDC": {"encoder_layers_per_block": [1] * 6, "decoder_layers_per_block": [1] * 6},
    "AutoencoderKLCogVideoX": {"layers_per_block": 1},
    "AutoencoderKLHunyuanVideo": {"layers_per_block": 1},
    "AutoencoderKLKVAEVideo": {"num_res_blocks": 1},
    # By default it states twice the ratios that it has.
    "AutoencoderKLLTX2Video": {"layers_per_block": [1] * 5, "decoder_layers_per_block": [1] * 4},
    "AutoencoderKLLTXVideo": {"layers_per_block": [1] * 5, "decoder_layers_per_block": [1] * 5},
    "AutoencoderKLMochi": {"layers_per_block": [1] * 5},
}


@pytest.mark.parametrize("name", AUTOENCODERS)
def test_an_autoencoders_ratios_are_those_of_its_encode(name):
    spec = spec_of(name, **AUTOENCODERS[name])
    vae = describe(spec).geometry
    with torch.device("meta"), torch.no_grad():
        frames = [] if name == "AutoencoderDC" else [25]
        (encoded,) = build(spec).encode(torch.zeros(1, 3, *frames, 64, 128), return_dict=False)
    latents = encoded if isinstance(encoded, torch.Tensor) else encoded.mode()
    frames = [24 // vae.frame_scale + 1] if vae.video else []
    assert latents.shape == (1, vae.channels, *frames, 64 // vae.scale, 128 // vae.scale)


def test_an_autoencoder_that_has_no_ratio_is_not_given_one():
    spec = spec_of("AutoencoderKLMiniMaxH3", decoder_num_layers=1, layers_per_block=1)
    assert describe(spec).geometry.kind is None


def test_a_class_that_cannot_be_traced_has_no_peak_and_says_why(tmp_path):
    spec = spec_of("Kandinsky6SRTransformer3DModel", num_visual_blocks=1)
    folder = narrow.write_configs(
        tmp_path, {"transformer": spec, "vae": narrow.specs("sd15")["vae"]}
    )
    plan = Plan.from_dict({"model": folder, "flags": LORA})
    result = estimate(plan)
    assert result["phases"]["train"]["memory"]["peak"] is None
    assert "sparse attention" in str(result)


@pytest.fixture
def entries(monkeypatch):
    """The classes of a copy of denoisers.json."""
    data = copy.deepcopy(denoisers._data())
    monkeypatch.setattr(denoisers, "_data", lambda: data)
    return data["classes"]


def trace_small(spec):
    return trace(spec, describe(spec).rows, STEP, Sizes(1, 4, 4, 1, 4))


def test_an_unlisted_class_is_not_traced_without_an_optional_caption(entries):
    spec, _ = hunyuan_image()
    del entries[spec.class_name]
    with pytest.raises(NotTraced, match="'encoder_hidden_states_2' is not known"):
        trace_small(spec)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"token": 77}, "unknown key 'token'"),
        ({"latents": "clip"}, "unknown latents 'clip'"),
        ({"arguments": {"timestp": ["batch"]}}, "no argument 'timestp'"),
        ({"arguments": {"timestep": {"float": ["batch"]}}}, "the rule for 'timestep'"),
        ({"arguments": {"timestep": "batch"}}, "the rule for 'timestep'"),
        ({"arguments": {"timestep": ["bach"]}}, "no number for 'bach'"),
    ],
)
def test_a_wrong_entry_is_named(entries, mistake, message):
    spec, _ = ltx()
    entries[spec.class_name] |= mistake
    with pytest.raises((PlanError, NotTraced), match=message):
        trace_small(spec)


@pytest.mark.slow
def test_four_in_five_denoisers_have_a_peak_with_their_default_config():
    names = try_denoisers.denoiser_classes()
    reasons = try_denoisers.sweep(names)
    assert len(reasons) <= len(names) / 5, reasons
    for name in reasons.keys() & try_denoisers.COMPLETED.keys():
        completed = try_denoisers.cut_spec(name, **try_denoisers.COMPLETED[name])
        assert try_denoisers.why_no_peak(completed) is None
