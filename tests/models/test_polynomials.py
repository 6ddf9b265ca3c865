"""A polynomial is stored only if direct traces confirm it."""

import functools

import attrs
import derive_tables
import diffusers
import narrow
import pytest
import torch
from polynomials.shortened import Tracer

from placement.estimate.tracing.describe import describe
from placement.estimate.tracing.trace import trace
from placement.models import profiles
from placement.models.polynomials import look_up, polynomial_key
from placement.models.trace_settings import Sizes, TraceSettings, trace_key

DECODE = ("sd15", "vae", TraceSettings(task="decode", half=False), Sizes(height=64, width=64))
DENOISE = ("flux1-dev", "transformer", TraceSettings(task="infer", half=False))
DENOISE += (Sizes(height=64, width=64, tokens=24),)


def filled(family, name, settings, sizes):
    table = attrs.evolve(describe(narrow.specs(family)[name]), polynomials={}, traces={})
    derive_tables.Filler(table).fill({polynomial_key(settings, sizes): {sizes: settings}})
    return table


def with_tiles(patch):
    decode = diffusers.AutoencoderKL.decode

    def tiled(self, latents, **options):
        self.use_tiling, self.tile_latent_min_size, self.tile_sample_min_size = True, 32, 256
        return decode(self, latents, **options)

    patch.setattr(diffusers.AutoencoderKL, "decode", tiled)


def with_a_reference_image(patch):
    forward = diffusers.FluxTransformer2DModel.forward

    @functools.wraps(forward)
    def doubled(self, hidden_states, img_ids, **others):
        latents = hidden_states
        both = {"hidden_states": torch.cat([latents] * 2, 1), "img_ids": torch.cat([img_ids] * 2)}
        return [forward(self, **both, **others)[0][:, : latents.shape[1]]]

    patch.setattr(diffusers.FluxTransformer2DModel, "forward", doubled)


@pytest.mark.parametrize("case", [DECODE, DENOISE], ids=["vae", "flux"])
def test_a_confirmed_polynomial_holds_at_a_third_size(case):
    table, (*_, settings, sizes) = filled(*case), case
    third = sizes._replace(height=40, width=120)
    direct = trace(table.spec, table.rows, settings, third)
    assert look_up(table, settings, third).resident == pytest.approx(direct.resident, rel=0.01)
    assert table.traces == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "change"), [(DECODE, with_tiles), (DENOISE, with_a_reference_image)]
)
def test_where_the_primes_are_misread_the_direct_trace_is_stored(monkeypatch, case, change):
    change(monkeypatch)
    table, (*_, settings, sizes) = filled(*case), case
    assert table.polynomials == {} and list(table.traces) == [trace_key(settings, sizes)]


LORA = {"trainable": ("lora",), "lora": ("attention",)}


@pytest.mark.parametrize(
    "settings",
    [
        TraceSettings(task="train", half=True, autocast=True, checkpointing=True, **LORA),
        TraceSettings(task="train", half=False, autocast=True, trainable=("all",)),
    ],
    ids=["lora", "full"],
)
def test_a_model_with_blocks_left_out_traces_as_the_whole_one(settings):
    spec = narrow.specs("flux1-dev")["transformer"]
    spec = spec._replace(config=spec.config | {"num_layers": 8, "num_single_layers": 11})
    tracer, sizes = Tracer(spec), Sizes(height=8, width=8, tokens=5, rank=4)
    assert [count for _, count in tracer.runs] == [4, 7]
    assert tracer.trace(settings, sizes) == trace(spec, describe(spec).rows, settings, sizes)


def test_a_stored_profile_holds_at_another_size_and_batch():
    settings = TraceSettings(task="train", half=True, autocast=True, checkpointing=True, **LORA)
    sizes = Sizes(height=64, width=64, tokens=24, rank=4)
    table = filled("flux1-dev", "transformer", settings, sizes)
    third = sizes._replace(batch=3, height=40, width=120)
    direct = trace(table.spec, table.rows, settings, third).profile
    for found, traced in zip(profiles.look_up(table, settings, third), direct, strict=True):
        assert [stretch.block for stretch in found] == [stretch.block for stretch in traced]
        ours, theirs = (
            [*map(sum, zip(*(s.work for s in each), strict=True))] for each in (found, traced)
        )
        assert ours == pytest.approx(theirs, rel=0.1)


def test_a_model_that_pads_its_sequences_and_takes_lists_gets_a_polynomial():
    settings = TraceSettings(task="train", half=False, **LORA)
    sizes = Sizes(batch=2, height=64, width=64, tokens=512, rank=4)
    table = filled("z-image", "transformer", settings, sizes)
    third = sizes._replace(batch=4, height=32, width=96)
    direct = trace(table.spec, table.rows, settings, third)
    assert look_up(table, settings, third).resident == pytest.approx(direct.resident, rel=0.01)
