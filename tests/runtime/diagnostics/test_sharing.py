"""An image encoder that is a component of its own, and also part of an adapter."""

import pytest
import torch
from support import devices_of, on, plan

from placement import Placer


@pytest.fixture
def shared(device):
    encoder = torch.nn.Linear(4, 4)
    adapter = torch.nn.ModuleDict({"encoder": encoder, "head": torch.nn.Linear(4, 4)})
    placer = Placer({"adapter": adapter, "image_encoder": encoder})
    placer.apply({"adapter": on(device, training=True, trainable="all")})
    return placer, encoder


def test_check_names_the_component_that_keeps_it_on_the_device(shared, device):
    placer, encoder = shared
    placer.apply({"image_encoder": on("cpu")})
    (finding,) = placer.check()
    assert (finding.kind, finding.component) == ("shared", "image_encoder")
    assert f"80 B stay on {device}, because 'adapter' holds them" in finding.message
    placer.apply({"adapter": on("cpu")})
    assert devices_of(encoder) == {"cpu"} and placer.check() == []


def test_its_own_mode_and_trainability_are_no_drift_of_the_other(shared):
    placer, encoder = shared
    placer.apply({"image_encoder": {"training": False, "trainable": "none"}})
    assert not encoder.training and not encoder.weight.requires_grad and placer.check() == []
    placer.components["adapter"]["head"].eval()
    assert [finding.kind for finding in placer.check()] == ["drift"]


def test_check_names_the_component_that_keeps_it_in_train_mode(shared):
    placer, _ = shared
    placer.apply({"adapter": {"training": True}, "image_encoder": {"training": False}})
    (finding,) = placer.check()
    assert finding.kind == "shared" and "part of 'adapter'" in finding.message


@pytest.mark.parametrize("phase", ["train", "cache_clip"])
def test_unload_parks_whatever_any_phase_places(device, phase):
    parts = {name: torch.nn.Linear(2, 2) for name in ("image_encoder", "stranger")}
    parts["stranger"].to(device)
    placer = Placer(parts, plan(device, {}, phases={phase: {"image_encoder": on("accelerator")}}))
    placer.apply(phase)
    placer.apply("unload")
    assert devices_of(parts["image_encoder"]) == {"cpu"}
    assert devices_of(parts["stranger"]) == {device.type}
