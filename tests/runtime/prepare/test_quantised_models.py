"""A model that the plan has quantised is saved, loaded, resumed and cast as a plain one is."""

import narrow
import pytest
import tiny
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from diffusers import FluxTransformer2DModel
from support import (
    LORA,
    add_adapter,
    holds,
    learners_of,
    plan,
    same_bits,
    step,
)
from transformers import CLIPTextModel

from placement import Placer, StateError


@pytest.fixture
def folder(tmp_path):
    tiny.build(tiny.flux)[0].save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def quantised(folder, card, method, name="transformer", flags=LORA, **state):
    pytest.importorskip("torchao" if method == "fp8" else "bitsandbytes")
    workload = {"apply": True, "quantize": {name: method}}
    chosen = plan(card, flags, workload=workload, phases={"train": {name: state}})
    prepare = {name: add_adapter} if flags else {}
    placer = Placer.from_pretrained(folder, chosen, prepare=prepare)
    placer.apply("train")
    return placer, placer.components[name]


@pytest.mark.parametrize("method", ["fp8", "nf4", "int8"])
@pytest.mark.parametrize("blocks", [0, 4])
def test_accelerate_resumes_a_quantised_run_to_its_own_bits(
    device, folder, tmp_path, monkeypatch, method, blocks
):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))  # An old one knows no simulated one.

    def start():
        AcceleratorState._reset_state(True)
        accelerator = Accelerator()
        placer, model = quantised(folder, device, method, stream_blocks=blocks)
        model, optimizer = accelerator.prepare(
            model, torch.optim.AdamW(placer.trainable_parameters())
        )
        placer.attach(optimizer)
        return accelerator, model, lambda: step(model, tiny.flux()[1], device, optimizer)

    accelerator, first, train = start()
    train(), accelerator.save_state(tmp_path), train()
    accelerator, second, train = start()
    accelerator.load_state(tmp_path), train()
    AcceleratorState._reset_state(True)
    assert same_bits(learners_of(second), learners_of(first))


@pytest.mark.parametrize("method", ["fp8", "nf4", "int8"])
@pytest.mark.parametrize("where", ["accelerator", "released"])
@pytest.mark.parametrize("name", ["transformer", "text_encoder"])
def test_a_quantised_model_is_saved_as_the_plain_one_that_it_computes(
    device, tmp_path, method, where, name
):
    make, cls = (
        (tiny.flux, FluxTransformer2DModel) if name == "transformer" else (tiny.clip, CLIPTextModel)
    )
    (plain := tiny.build(make)[0]).save_pretrained(tmp_path / "in")
    _, model = quantised(tmp_path / "in", device, method, name, {}, device=where)
    model.save_pretrained(tmp_path / "out")
    saved = cls.from_pretrained(tmp_path / "out")
    errors = [
        (a - b).norm() / b.norm().clamp(min=1e-9)
        for a, b in zip(saved.parameters(), plain.parameters(), strict=True)
    ]
    assert 0 < max(errors) < {"fp8": 0.04, "nf4": 0.12, "int8": 0.01}[method]
    assert any(map(holds, model.parameters())) == (where != "released")


@pytest.mark.parametrize("method", ["fp8", "nf4"])
def test_other_plain_weights_are_quantised_as_they_load(device, folder, method):
    _, model = quantised(folder, device, method, flags={})
    other, forward = tiny.build(tiny.flux)
    model.load_state_dict(state := {key: value * 0.5 for key, value in other.state_dict().items()})
    other.load_state_dict(state)
    narrow.quantise(other, method)
    other.to(device)
    with torch.no_grad():
        assert same_bits(forward(model, device), forward(other, device))
    with pytest.raises(StateError, match="cannot be written to"):
        model.state_dict()["proj_out.weight"].zero_()


@pytest.mark.parametrize("method", ["fp8", "nf4"])
def test_what_would_lose_values_in_a_quantised_model_is_refused(device, folder, method):
    placer, model = quantised(folder, device, method)
    original = {file: file.read_bytes() for file in folder.iterdir()}
    with placer.phase("unload"):
        with pytest.raises(StateError, match="rounded away if it were merged"):
            model.fuse_lora()
        with pytest.raises(StateError, match="Save to another folder"):
            model.save_pretrained(folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == original


@pytest.mark.parametrize("blocks", [0, 4])
def test_an_fp8_model_runs_after_a_cast(device, folder, blocks):
    _, model = quantised(folder, device, "fp8", stream_blocks=blocks)
    forward = tiny.flux()[1]
    with torch.no_grad():
        expected = forward(model, device)
        model.to(torch.bfloat16).to(torch.float32)
        assert (forward(model, device) - expected).norm() < 0.02 * expected.norm()
        assert {weight.dtype for weight in model.bfloat16().parameters()} == {torch.bfloat16}
