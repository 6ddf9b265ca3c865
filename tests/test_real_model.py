"""google/ddpm-cifar10-32, a trained model, from its hub id."""

import pytest
import torch
import train_ddpm
from diffusers import UNet2DModel
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from planning import estimate, states_of
from safetensors.torch import load_file
from support import needs, plan, same_bits

import placement
from placement.estimate.result import largest_needs

MODEL = "google/ddpm-cifar10-32"
SHORT = ["--steps", 2, "--batch-size", 1, "--held-out", 1, "--samples", 1, "--sample-steps", 1]


@pytest.fixture(scope="module", autouse=True)
def downloaded():
    try:
        snapshot_download(
            MODEL, allow_patterns=["model_index.json", "config.json", "*.safetensors"]
        )
    except LocalEntryNotFoundError as error:
        pytest.skip(f"the hub cannot be reached, and its cache lacks {MODEL}: {error}")


def test_it_has_the_weights_that_diffusers_loads():
    placer = placement.Placer.from_pretrained(MODEL, plan("cpu", {}))
    placer.apply("sample")
    found, expected = placer.components["unet"], UNet2DModel.from_pretrained(MODEL)
    assert same_bits(dict(found.state_dict()), dict(expected.state_dict()))


def test_a_run_that_fit_makes_stream_has_the_resident_runs_bits(sim, tmp_path, monkeypatch):
    needs("diffusers", 0, 36)  # To trace a checkpointed model, for `fit`.
    plans, fit = [], placement.fit
    monkeypatch.setattr(placement, "fit", lambda *a: plans.append(fit(*a)) or plans[-1])

    def run(name, *options):
        options = [*SHORT, "--device", sim, "--output", tmp_path / name, *options]
        losses = train_ddpm.main(list(map(str, options)))
        picture = (tmp_path / name / "before-and-after.png").read_bytes()
        return load_file(tmp_path / name / "lora.safetensors"), losses, picture

    lora, losses, picture = run("resident")
    needed, _ = largest_needs(estimate(plans[0]))
    streamed_lora, *others = run("streamed", "--budget", f"{(needed >> 20) - 70}MiB")
    streams = [bool(states_of(p, "train", ["unet"])["unet"].stream_blocks) for p in plans]
    assert streams == [False, True]
    assert same_bits(streamed_lora, lora) and others == [losses, picture]
    assert all(map(torch.any, lora.values())) and losses["after"] != losses["before"]
