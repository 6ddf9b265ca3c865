"""The shipped tables, against known counts and against the real models."""

import pytest
from planning import estimate

from placement import Plan
from placement.estimate.tracing.describe import describe
from placement.estimate.tracing.trace import trace
from placement.models.families import shipped_specs, shipped_table
from placement.models.polynomials import look_up
from placement.models.trace_settings import Sizes, TraceSettings

CLIP_L, CLIP_G, T5, VAE_4, VAE_16 = 123060480, 694659840, 4762310656, 83653863, 83819683
SD3 = {"text_encoder": 123650304, "text_encoder_2": CLIP_G, "text_encoder_3": T5, "vae": VAE_16}
COUNTS = {
    "sd15": {"unet": 859520964, "text_encoder": CLIP_L, "vae": VAE_4},
    "sdxl": {"unet": 2567463684, "text_encoder": CLIP_L, "text_encoder_2": CLIP_G, "vae": VAE_4},
    "sdxl-refiner": {"unet": 2259526660, "text_encoder_2": CLIP_G, "vae": VAE_4},
    "sd35-medium": {"transformer": 2243171520, **SD3},
    "sd35-large": {"transformer": 8056627520, **SD3},
    "flux1-dev": {
        "transformer": 11901408320,
        "text_encoder": CLIP_L,
        "text_encoder_2": T5,
        "vae": VAE_16,
    },
    "qwen-image": {"transformer": 20430401088, "text_encoder": 8292166656, "vae": 126892531},
    "wan21-t2v-1.3b": {"transformer": 1418996800, "text_encoder": 5680910336, "vae": 126892531},
}
QWEN_4B, FLUX2_VAE, WAN_VAE, WAN_14B = 4022468096, 84046115, 126892531, 14288491584
WAN = {"text_encoder": 5680910336, "vae": WAN_VAE}
COUNTS |= {
    "flux1-kontext": COUNTS["flux1-dev"],
    "qwen-image-edit-2509": COUNTS["qwen-image"],
    "chroma": {"transformer": 8899983424, "text_encoder": T5, "vae": VAE_16},
    "flux2-dev": {"transformer": 32223281152, "text_encoder": 24011361280, "vae": FLUX2_VAE},
    "flux2-klein-4b": {"transformer": 3875544576, "text_encoder": QWEN_4B, "vae": FLUX2_VAE},
    "flux2-klein-9b": {"transformer": 9078581248, "text_encoder": 8190735360, "vae": FLUX2_VAE},
    "z-image": {"transformer": 6154908736, "text_encoder": QWEN_4B, "vae": VAE_16},
    "krea2": {"transformer": 12820073036, "text_encoder": 4437815808, "vae": WAN_VAE},
    "wan21-t2v-14b": {"transformer": WAN_14B, **WAN},
    "wan22-t2v-a14b": {"transformer": WAN_14B, "transformer_2": WAN_14B, **WAN},
    "wan22-i2v-a14b": {"transformer": 14288901184, "transformer_2": 14288901184, **WAN},
    "wan22-ti2v-5b": {"transformer": 4999787712, **WAN, "vae": 704688668},
    "ltx-2.3": {
        **{"transformer": 18988838144, "text_encoder": 12187325040, "connectors": 3172227584},
        **{"vae": 726105969, "audio_vae": 53248146, "vocoder": 128537448},
    },
}


def counts(**keys):
    plan = Plan.from_dict(keys)
    train = estimate(plan)["phases"]["train"]
    return {name: component["parameters"] for name, component in train["components"].items()}


@pytest.mark.parametrize("family", COUNTS)
def test_parameter_counts(family):
    assert counts(model=family) == COUNTS[family]


def test_flags_add_a_controlnet_and_the_refiner():
    assert counts(model="sdxl", flags={"train_adapter": True})["controlnet"] == 1251014160
    assert counts(extends="sdxl-refiner-lora")["refiner_unet"] == COUNTS["sdxl-refiner"]["unet"]
    assert counts(model="flux1-dev", flags={"train_adapter": True})["adapter"] is None


@pytest.mark.slow
@pytest.mark.parametrize("component", shipped_specs())
def test_each_table_is_derived_and_traced_again(component):
    shipped = shipped_table(component)
    fresh = describe(shipped.spec)
    stale = "run: python scripts/derive_tables.py"
    assert sorted(shipped.rows) == sorted(fresh.rows), stale
    assert (shipped.blocks, shipped.geometry) == (fresh.blocks, fresh.geometry), stale
    if component.endswith(("vae", "vocoder")) or component.startswith("vae"):
        run = TraceSettings(task="decode", half=True, autocast=True)
    elif component.endswith(("unet", "transformer")):
        lora = {"trainable": ("lora",), "lora": ("attention",)}
        run = TraceSettings(task="train", half=True, autocast=True, checkpointing=True, **lora)
    elif "controlnet" in component:
        return  # It is traced with its UNet.
    else:
        run = TraceSettings(task="infer", half=True)
    # These are not the sizes at which the polynomials were confirmed.
    geometry, cell = fresh.geometry, fresh.geometry.cell
    frames = 2 if geometry.video or geometry.control_tokens is not None else 1
    if geometry.kind in ("audio vae", "vocoder"):
        frames = 7
    elif component == "qwen-image-vae":
        frames = 1
    tokens = min(geometry.tokens or 256, 256)
    sizes = Sizes(1, 24 * cell, 16 * cell, frames, tokens, rank=16, audio=9)
    stored, traced = look_up(shipped, run, sizes), trace(fresh.spec, fresh.rows, run, sizes)
    assert stored.resident == pytest.approx(traced.resident, rel=0.01), stale
    assert stored.offloaded == pytest.approx(traced.offloaded, rel=0.01), stale
    assert stored.reads_values == traced.reads_values, stale


def test_the_sdxl_vae_encoders_live_peak_at_1024_px():
    encode, sizes = TraceSettings(task="encode", half=True), Sizes(height=128, width=128)
    found = look_up(shipped_table("vae-4"), encode, sizes)
    assert found.resident.peak == pytest.approx(1_348_468_736, rel=1e-4)
