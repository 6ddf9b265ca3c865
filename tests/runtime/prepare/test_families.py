"""Loading, casting and tiling the components that only some families have, such as vocoders."""

import copy

import diffusers
import narrow
import pytest
import torch
from support import (
    devices_of,
    holds,
    same_bits,
)
from whole_families import (
    NEEDS_FAMILIES,
    add_lora_to,
    loaded,
    modules_of,
    plan_for,
    save,
)

from placement import Placer, Plan, PlanError
from placement.runtime.modules.build import build

pytestmark = NEEDS_FAMILIES


def test_tiling_is_refused_and_missed_only_where_no_vae_can_tile(device):
    specs = narrow.specs("ltx-2.3")
    parts = {name: build(specs[name]) for name in ("audio_vae", "vocoder")}
    asked = {"vae_tiling": True}
    applying = plan_for("ltx-2.3", device, {}, workload=asked | {"apply": True})
    describing = plan_for("ltx-2.3", device, {}, workload=asked)
    with pytest.raises(PlanError, match=r"'audio_vae' .* cannot tile"):
        Placer(parts, applying)
    assert [f.component for f in Placer(parts, describing).check()] == ["audio_vae", "vocoder"]
    parts["vae"] = build(specs["vae"])
    assert [f.component for f in Placer(parts, describing).check()] == ["vae"]
    assert Placer(parts, applying).check() == [] and parts["vae"].use_tiling


def test_the_ltx_preset_loads_a_saved_pipeline_one_phase_at_a_time(device, tmp_path):
    modules = modules_of("ltx-2.3")
    narrow.pipeline("ltx-2.3", modules).save_pretrained(tmp_path)
    chosen = Plan.load("ltx2-lora", device=str(device))
    placer = Placer.from_pretrained(tmp_path, chosen, prepare={"transformer": add_lora_to})
    pipe = diffusers.LTX2Pipeline.from_pretrained(tmp_path, **placer.components)

    def read_so_far():
        return {name for name in modules if holds(next(pipe.components[name].parameters()))}

    assert read_so_far() == set()
    with placer.phase("cache_text"):
        assert read_so_far() == {"text_encoder", "connectors"}
        assert devices_of(pipe.connectors) == {device.type}
    with placer.phase("cache_latents"):
        assert read_so_far() == {"vae", "audio_vae", "vocoder"}
        for name in read_so_far():
            expected = [weight.bfloat16().to(device) for weight in modules[name].parameters()]
            assert same_bits(list(pipe.components[name].parameters()), expected)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_vocoder_that_the_plan_casts_runs_without_autocast(device, tmp_path, is_lazy):
    parts = {"vocoder": modules_of("ltx-2.3")["vocoder"]}
    save(tmp_path, "ltx-2.3", parts)
    mel = torch.linspace(-1, 1, 2 * 4 * 16).view(1, 2, 4, 16).to(device, torch.bfloat16)
    expected = copy.deepcopy(parts["vocoder"]).to(device, torch.bfloat16)(mel)
    phases = {"train": {"vae": {"device": "released"}}}
    chosen = plan_for("ltx-2.3", device, {}, dtypes={"frozen": "bf16"}, phases=phases)
    if is_lazy:
        placer = Placer.from_pretrained(tmp_path, chosen)
    else:
        placer = Placer(loaded(tmp_path, parts), chosen)
    placer.apply("train")
    with placer.phase("decode"):
        assert same_bits(placer.components["vocoder"](mel), expected)


def test_a_buffer_that_only_looks_like_a_filter_is_not_cast(device):
    positions = torch.nn.Identity()
    positions.register_buffer("filter", torch.rand(100, 1, 16))
    encoder = torch.nn.Sequential(torch.nn.Linear(16, 16), positions)
    Placer({"text_encoder": encoder}, plan_for("chroma", device, {}, dtypes={"frozen": "bf16"}))
    assert (encoder[0].weight.dtype, positions.filter.dtype) == (torch.bfloat16, torch.float32)
