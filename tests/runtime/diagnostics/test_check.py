"""Findings, records and the note on an out-of-memory error."""

import contextlib
import gc
import json
import shutil

import pytest
import simdev
import tiny
import torch
from fine_tuning import Run
from support import allocated, nbytes, plan, quantise, state_of, step, trio
from torch import nn

from placement import Placer
from placement.cli import main


def kinds(placer):
    return [(finding.kind, finding.component) for finding in placer.check()]


@pytest.fixture
def run(device):
    parts, forward = trio()
    placer = Placer(parts, plan(device))
    placer.apply("train")
    assert placer.check() == []
    return placer, parts, forward


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda unet: unet.conv_out.cpu(), "conv_out.weight is on cpu"),
        (lambda unet: unet.mid_block.eval(), "eval mode"),
        (lambda unet: unet.disable_adapters(), "requires_grad changed"),
    ],
)
def test_drift_is_named_and_mended(run, slip, words):
    placer, parts, _ = run
    parts["unet"]._hf_peft_config_loaded = True
    slip(parts["unet"])
    (finding,) = placer.check()
    assert (finding.kind, finding.component) == ("drift", "unet") and words in finding.message
    placer.apply("train")
    assert placer.check() == []


def test_a_stray_tensor_is_named_by_path_size_and_device(run, device):
    placer, parts, _ = run
    parts["vae"].decoder.cache = {"last": torch.ones(512, device=device)}
    (finding,) = placer.check()
    assert finding.kind == "leak"
    assert f"vae.decoder.cache.last holds 2.0 KiB (2048 bytes) on {device}" in finding.message


def test_memory_that_no_component_holds(run, device):
    kept = torch.empty(300 << 20, dtype=torch.uint8, device=device)
    assert kinds(run[0]) == [("leak", None)] and kept.numel()


def test_an_optimizer_that_misses_what_learns(run):
    placer = run[0]
    placer.attach(optimizer := torch.optim.AdamW(placer.trainable_parameters()[1:]))
    assert kinds(placer) == [("optimizer", "unet")] and optimizer


def test_reentrant_checkpointing_with_no_input_that_requires_grad(device):
    clip, forward = tiny.build(tiny.clip, lora=True)
    clip.gradient_checkpointing_enable({"use_reentrant": True})
    with contextlib.suppress(AttributeError):  # Only transformers 5 has turned them on.
        clip.disable_input_require_grads()
    placer = Placer(
        {"text_encoder": clip}, plan(device, {"train_text_encoder": True, "train_lora": True})
    )
    placer.apply("train")
    (finding,) = placer.check()
    assert (finding.kind, finding.component) == ("checkpointing", "text_encoder")
    assert "use_reentrant=False" in finding.message
    with pytest.warns(UserWarning, match="None of the inputs"):
        assert not forward(clip, device).requires_grad
    clip.enable_input_require_grads()
    assert placer.check() == []


def test_a_workload_that_is_not_the_run(device):
    workload = {"lora_rank": 16, "gradient_checkpointing": True, "optimizer": "adamw8bit"}
    placer = Placer(trio()[0], plan(device, workload=workload | {"quantize": {"vae": "int8"}}))
    placer.apply("train")
    placer.attach(optimizer := torch.optim.AdamW(placer.trainable_parameters()))
    subjects = ["unet", "unet", "vae", "optimizer"]
    assert kinds(placer) == [("workload", subject) for subject in subjects] and optimizer


def test_a_record_has_the_shape_of_a_pasted_log(device):
    model = quantise(torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False)), "int8")
    placer = Placer({"unet": model}, plan(device, {}))
    placer.apply("train")
    record = placer.measure("here")
    assert list(record)[:7] == [
        "label",
        "pid",
        "allocated",
        "reserved",
        "peak",
        "free_total",
        "components",
    ]
    assert record["components"]["unet"] == {
        "parameters": {f"{device}/torch.int8": 2048},
        "bnb_state": {
            f"weight.CB/{device}/torch.int8": 2048,
            f"weight.SCB/{device}/torch.float32": 128,
        },
    }
    assert record["accounted"] == 2176
    assert Placer({"unet": model}, plan("cpu", {})).measure("x")["allocated"] is None


def test_our_own_log_has_a_record_per_transition_and_audits_clean(device, tmp_path, capsys):
    parts, forward = trio()
    placer = Placer(parts, plan(device), log=(log := tmp_path / "logs" / "run.jsonl"))
    placer.apply("train")
    placer.attach(optimizer := torch.optim.AdamW(placer.trainable_parameters()))
    step(parts["unet"], forward, device, optimizer)
    with placer.phase("decode"):
        pass
    labels = [json.loads(line)["label"] for line in log.read_text().splitlines()]
    assert labels == ["train", "decode", "back to train"]
    assert main(["audit", str(log)]) == 0 and "No leak" in capsys.readouterr().out


def test_the_note_on_running_out_of_memory(sim):
    parts, forward = trio()
    placer = Placer(parts, plan(sim))
    with pytest.raises(torch.OutOfMemoryError) as caught, placer.phase("train"):
        placer.attach(optimizer := torch.optim.AdamW(placer.trainable_parameters()))
        step(parts["unet"], forward, sim, optimizer, zero=False)
        with simdev.capacity(allocated() + nbytes(parts["unet"]) // 2):
            forward(parts["unet"], sim)
    lines = caught.value.__notes__[0].splitlines()
    assert lines[0].startswith("Out of memory on sim:0 in phase 'train', asking for ")
    assert lines[1].startswith("  unet: weights ") and "gradients" in lines[1]
    assert lines[2].startswith("  optimizer: ") and "not accounted for" in lines[3]
    assert lines[5] == "  unet.up_blocks.0.resnets.0.conv1.weight [32, 64, 3, 3] float32 72.0 KiB"
    assert len(lines) == 16 and lines[-1].startswith("To free most: ")


@pytest.mark.parametrize(
    ("optimizer", "advice", "way"),
    [
        ("adamw", "set phases.train.optimizer.device to cpu", "H"),
        ("adafactor", "set phases.train.unet.stream_blocks to 12, with stream_trainable", "S"),
    ],
)
def test_the_advice_to_a_full_fine_tune_lets_it_run(sim, optimizer, advice, way):
    def start(way):
        blocks = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12)))
        made = blocks, lambda model, device: model(torch.ones(1, 256, device=device))
        return Run(made, sim, way, optimizer)

    run = start("")
    run.train(1)
    room = allocated() + nbytes(run.model) // 8
    with (
        pytest.raises(torch.OutOfMemoryError) as caught,
        run.placer.phase("train"),
        simdev.capacity(room),
    ):
        run.step()
    assert f"To free most: {advice} (up to " in caught.value.__notes__[0]
    run.placer.close()
    del run, caught
    gc.collect()
    with simdev.capacity(room):
        start(way).train(2)


def test_a_trainer_that_uses_apply_gets_the_same_from_check(run, sim):
    placer, parts, forward = run
    try:
        with simdev.fail_allocation(20):
            forward(parts["unet"], sim)
    except torch.OutOfMemoryError:
        (finding,) = placer.check()
    assert finding.message.startswith("Out of memory on sim:0 in phase 'train'")


def test_a_log_never_costs_a_run_its_state(device, tmp_path):
    parts, _ = trio()
    log = tmp_path / "logs" / "memory.jsonl"
    placer = Placer(parts, plan(device), log=log)
    placer.apply("train")
    before = state_of(parts)
    shutil.rmtree(log.parent)
    with placer.phase("decode"):
        pass
    assert len(log.read_text().splitlines()) == 2 and state_of(parts) == before
    log.unlink()
    log.mkdir()
    with pytest.warns(UserWarning, match="misses records"), placer.phase("decode"):
        pass
    assert state_of(parts) == before


def test_a_device_that_cannot_say_how_much_is_free(device, monkeypatch):
    def unsupported(*_):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    monkeypatch.setattr(torch.accelerator, "get_memory_info", unsupported, raising=False)
    record = Placer(trio()[0], plan(device)).measure("now")
    assert record["free_total"] is None and record["allocated"] is not None
