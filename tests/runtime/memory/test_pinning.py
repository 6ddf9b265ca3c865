"""`pinned_memory`: how much is pinned, and for whom."""

import platform
from types import SimpleNamespace

import psutil
import pytest
import simdev
from support import (
    allocated,
    gradients_of,
    late_copies,
    plan,
    quantised_flux,
    same_bits,
    tensors,
    trio,
    values_of,
)

from placement import Placer, Plan, PlanError
from placement.runtime.memory.pinning import PinnedMemory

KIB, GIB = 1 << 10, 1 << 30


@pytest.mark.sweep
@pytest.mark.parametrize("before", [(), ("sample", "unload"), ("sample", "unload", "sample")])
@pytest.mark.parametrize("limit", [False, 64, 480, 2048])
def test_the_limit_holds_and_streamed_blocks_are_served_first(sim, limit, before):
    allocated()
    pinned = simdev.pinned_bytes()
    (model, forward), others = quantised_flux("plain"), trio()[0]
    expected = gradients_of(quantised_flux("plain")[0].requires_grad_(), forward, "cpu")
    parts = {"refiner": others["unet"], "vae": others["vae"], "unet": model}
    values = values_of(parts)
    phases = {
        "train": {"unet": {"stream_blocks": 4, "offload_activations": True}},
        "sample": {"unet": {"stream_blocks": 0}},
    }
    placer = Placer(parts, plan(sim, phases=phases, pinned_memory=limit and f"{limit} KiB"))
    with late_copies(sim):
        for phase in (*before, "train", "decode", "train"):
            placer.apply(phase)
            assert simdev.pinned_bytes() - pinned <= limit * KIB
            if phase == "train":
                found = gradients_of(model, forward, sim)
                assert simdev.pinned_bytes() - pinned <= limit * KIB
                waiting = [t for t in tensors(model).values() if t.is_cpu]
                is_enough = limit * KIB >= sum(t.nbytes for t in waiting)
                assert all(t.is_pinned() for t in waiting) == is_enough
                assert any(t.is_pinned() for t in waiting) == bool(limit)
                assert any("not pinned" in f.message for f in placer.check()) != is_enough
        with simdev.traffic() as seen:
            placer.apply("train")
        assert seen == simdev.Traffic()
    assert all(any(g.shape == e.shape and g.equal(e) for e in expected) for g in found)
    model.zero_grad()
    assert same_bits(values_of(parts), values)


@pytest.mark.parametrize(
    ("system", "release", "gib"),
    [("Windows", "11", 16), ("Linux", "5.15-microsoft-standard-WSL2", 16), ("Linux", "6.8", 35)],
)
def test_the_automatic_limit_for_40_gib_of_ram(monkeypatch, system, release, gib):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=40 * GIB))
    assert PinnedMemory().limit == gib * GIB


@pytest.mark.parametrize(
    ("typed", "stored"), [("Auto", "auto"), ("off", False), (" 8 GB", "8 GB"), (GIB, GIB)]
)
def test_the_setting_as_people_type_it(tmp_path, typed, stored):
    Plan.from_dict({"pinned_memory": typed}).save(tmp_path / "run.yaml")
    assert Plan.load(tmp_path / "run.yaml").to_dict()["pinned_memory"] == stored


@pytest.mark.parametrize("typed", [8, "8", "-1GB", "lots", [1]])
def test_a_bad_setting_is_refused(typed):
    with pytest.raises(PlanError, match="auto or false"):
        Plan.from_dict({"pinned_memory": typed})


def test_what_streamed_earlier_gives_way_to_what_streams_now(sim):
    parts = {name: quantised_flux("plain")[0] for name in ("text_encoder", "unet")}
    placer = Placer(parts, plan(sim, pinned_memory="480 KiB"))
    for name, other in (("text_encoder", "unet"), ("unet", "text_encoder")):
        state = {"device": "accelerator", "stream_blocks": 4, "trainable": "lora"}
        placer.apply({name: state, other: {"device": "cpu"}})
        assert all(p.is_pinned() for p in parts[name].parameters() if p.is_cpu)
