"""Traces are made at the size that was asked for, and only good ones are kept."""

import diffusers
import narrow
import pytest
from planning import estimate

from placement import Plan, version
from placement.estimate import catalog, dry_run
from placement.estimate.tracing import trace
from placement.plan.plan import config_of


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """A function that estimates a VAE's folder, and returns the result and the progress."""
    monkeypatch.setenv("PLACEMENT_CACHE", str(tmp_path / "cache"))
    folder = narrow.write_configs(tmp_path, {"vae": narrow.specs("sd15")["vae"]})

    def ask(resolution=64):
        settings = {"dtypes": {"frozen": "fp32"}, "workload": {"resolution": resolution}}
        plan, said = Plan.from_dict({"model": folder, **settings}), []
        return dry_run.estimate(
            config_of(plan), catalog.find_model(config_of(plan), said.append)
        ), said

    return ask


def decode_peak(result):
    return result["phases"]["decode"]["memory"]["peak"]


def test_a_folder_is_traced_once_per_size(ask):
    (first, said), again = ask(), ask()
    assert len(said) == 3 and again == (first, [])
    larger, said = ask(128)
    assert len(said) == 2 and decode_peak(larger) > decode_peak(first)


def test_another_version_of_ours_traces_again(ask, monkeypatch):
    first = ask()
    monkeypatch.setattr(version, "VERSION", "99.0")
    assert ask() == first


def test_a_failed_trace_is_not_kept(ask):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diffusers.AutoencoderKL, "decode", lambda *_, **__: 1 / 0)
        failed, said = ask()
    assert decode_peak(failed) is None and "division by zero" in failed["notes"][0]
    assert sum("decode" in line for line in said) == 1  # Though two phases decode.
    assert decode_peak(ask()[0]) > 0


def test_a_damaged_cache_is_traced_again(ask, tmp_path):
    first = ask()
    for file in (tmp_path / "cache").iterdir():
        file.write_bytes(file.read_bytes()[:9])
    assert ask() == first


def test_a_model_that_reads_a_value_gets_a_note(ask, monkeypatch):
    decode = diffusers.AutoencoderKL.decode

    def branching(self, latents, **options):
        return decode(self, latents * 2 if latents.max().item() else latents, **options)

    monkeypatch.setattr(diffusers.AutoencoderKL, "decode", branching)
    (note,) = ask()[0]["notes"]
    assert note.startswith("'vae' branches on its tensors' values")


@pytest.mark.parametrize(("resolution", "is_traced"), [(576, False), (520, True)])
def test_a_shipped_unet_is_traced_where_it_must_round_its_sides(monkeypatch, resolution, is_traced):
    sides = set()

    def noting(spec, rows, settings, sizes):
        sides.add(sizes.height)
        raise trace.NotTraced("noted")

    monkeypatch.setattr(trace, "trace", noting)
    plan = Plan.load("sd15-lora", workload={"resolution": resolution})
    estimate(plan)
    assert sides == ({resolution // 8} if is_traced else set())
