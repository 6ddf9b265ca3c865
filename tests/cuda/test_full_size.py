"""The shipped presets at their real sizes, under CUDA's own allocators."""

import json

import full_size
import pytest
import torch
from full_size import GIB, MIB, allowed, plan_for, predicted
from planning import estimate
from support import needs
from torch.utils.flop_counter import FlopCounterMode

from placement import Plan, fit
from placement.cli import main
from placement.estimate.memory import allowance
from placement.models.families import shipped_families

# A real GPU has workspaces too, and older libraries allocate otherwise. There, an estimate must
# only be high enough.
IS_AS_FITTED = full_size.nullcuda is not None and torch.__version__ >= "2.14"

# Every phase of every preset takes too long here, and is left to benchmarks/allowance.py. These
# families' presets run in full. Of the others, only the denoiser and the VAE are measured.
IN_FULL = ("sd15", "sdxl", "sd35-large", "flux1-dev", "qwen-image", "wan21-t2v-1.3b")
# These add nothing that a sibling lacks. benchmarks/families.py runs them too.
LEFT_OUT = ("sdxl-refiner", "sd35-medium", "wan22-t2v-a14b")
CASES = [case for case, given in full_size.CASES.items() if plan_for(*given).model in IN_FULL]
FAMILIES = [family for family in shipped_families() if family not in IN_FULL + LEFT_OUT]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_its_peaks_in_training_and_in_its_vae(null, family):
    needs("diffusers", 0, 43)
    with full_size.any_size():
        peaks = full_size.training_peaks(family) | full_size.vae_peaks(family)
    for name, (said, measured) in peaks.items():
        assert full_size.is_within_tolerance(said, measured), (name, (said - measured) / GIB)


@pytest.mark.parametrize("case", CASES)
def test_each_phase_has_its_peak_and_runs_in_its_allowance(start, case):
    plan = plan_for(*full_size.CASES[case])
    run, said = start(plan), predicted(plan)
    for phase in plan.phases:
        with run.entered(phase):
            peak, capacity = run.peak(phase), allowed(said[phase])
            error, tolerance = said[phase]["peak"] - peak, max(0.03 * peak, 0.15 * GIB)
            assert error >= -tolerance, (phase, error / GIB)
            if not IS_AS_FITTED:
                assert run.runs_in(phase, capacity + allowance.WORKSPACE), phase
                continue
            assert error <= tolerance, (phase, error / GIB)
            assert capacity - GIB <= peak or not run.runs_in(phase, capacity - GIB), phase
            assert run.runs_in(phase, capacity), phase


# benchmarks/fitted.py runs the cards in between.
@pytest.mark.parametrize(
    ("preset", "gib"),
    [("sdxl-lora", 8), ("flux-lora", 8), ("flux-lora", 24), ("qwen-image-lora", 8)],
)
def test_the_plan_that_fit_returns_runs_every_phase_on_its_card(start, preset, gib):
    plan = full_size.fitted_plan(preset, gib)
    peak = start(plan).on_a_card(gib)
    assert plan.phases == Plan.load(preset).phases and peak < gib * GIB
    if IS_AS_FITTED:
        said = max(memory["peak"] for memory in predicted(plan).values())
        assert said == pytest.approx(peak, rel=0.03, abs=0.15 * GIB)


@pytest.mark.parametrize(("preset", "gib"), [("sdxl-full", 12), ("flux-full", 8)])
def test_a_fitted_full_fine_tune_runs_on_its_card_with_its_copies_on_the_side(
    start, null, preset, gib
):
    plan = full_size.fitted_plan(preset, gib)
    run, said = start(plan), predicted(plan)
    peak = run.on_a_card(gib)
    if IS_AS_FITTED:
        assert max(memory["peak"] for memory in said.values()) == pytest.approx(peak, rel=0.03)
        run.optimizer.zero_grad()
        assert said["train"]["peak"] == pytest.approx(full_size.peak_of(run.step), rel=0.03)
    run.optimizer.zero_grad()
    with null.settings(lag=True), null.counting() as seen:
        run.step()
    moved = seen.h2d_bytes + seen.d2h_bytes
    assert seen.h2d_side_stream_bytes + seen.d2h_side_stream_bytes > 0.95 * moved > 10 * GIB
    assert seen.h2d_pinned_bytes + seen.d2h_pinned_bytes > 0.95 * moved
    assert seen.syncs <= 4 and seen.pins == 0 and run.placer.check() == []


@pytest.mark.parametrize("preset", ["flux-lora-12gb", "sdxl-full-12gb"])
def test_a_step_costs_what_is_said(start, null, preset):
    """benchmarks/step_counts.py has more, and a run from the disk."""
    plan = plan_for(preset)
    run = start(plan)
    said = estimate(plan)["phases"]["train"]["cost"]
    with FlopCounterMode(display=False) as counter:
        run.step()
    assert said["flops"] == pytest.approx(counter.get_total_flops(), rel=0.02)
    counted = full_size.counts_of_step(run)
    assert said["operators"] == pytest.approx(counted["operators"], rel=0.05)
    for key in ("upload_bytes", "download_bytes"):
        assert said[key] == pytest.approx(counted[key], rel=0.001)


def test_a_few_streamed_blocks_free_little_of_what_autocast_keeps(start):
    streaming = {"stream_blocks": 3, "stream_trainable": True}
    plan = plan_for("sdxl-full", phases={"train": {"unet": streaming}})
    run = start(plan)
    run.step()
    with run.entered("denoise"):
        assert run.peak("denoise") <= predicted(plan)["denoise"]["peak"] + 0.5 * GIB


@pytest.mark.parametrize("method", ["fp8", "nf4"])
def test_a_fitted_plan_that_quantises_runs_from_end_to_end(start, method):
    data = fit(plan_for("flux-lora", method), 12 * GIB, 32 * GIB).to_dict()
    # Quantised zeros are not zero bytes, so the null device could not prove their release.
    data["phases"]["train"].get("transformer", {}).pop("waits", None)
    assert start(Plan.from_dict(data)).on_a_card(12) < 12 * GIB


def test_a_plan_for_little_ram_runs_from_single_files_and_reads_what_is_said(null, tmp_path):
    needs("diffusers", 0, 43)
    plan = fit(plan_for("flux2-klein-4b-lora"), 8 * GIB, 4 * GIB)
    said, before = estimate(plan), null.state.pinned_bytes
    with full_size.watching_ram() as ram:
        run = full_size.RunFromFiles(plan, tmp_path)
        read = run.through_every_phase(8)
    train = said["phases"]["train"]
    assert read == pytest.approx(train["cost"]["disk_bytes"], rel=0.01) and read > GIB
    assert max(ram) - ram[0] < max(each["host"] for each in predicted(plan).values()) + GIB / 2
    assert null.state.pinned_bytes - before == pytest.approx(train["memory"]["host"], rel=0.15)
    assert not plan.workload.quantize and run.placer.check() == []
    run.placer.close()


def test_a_trip_to_decode_and_back_takes_few_launches_and_waits_and_no_more_memory(start, null):
    run = start(plan_for("flux-lora"))
    for steps in (0, 1):  # Before the first step, only the LoRA makes room for the fingerprints.
        for _ in range(steps):
            run.step()
        with run.placer.phase("decode"):
            pass
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with null.counting() as seen, run.placer.phase("decode"):
            pass
        assert seen.kernels < 10_000 and seen.syncs <= 6 and seen.d2h_bytes < 400 * MIB
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] <= before + 4 * MIB


@pytest.mark.parametrize("preset", ["flux-lora", "flux-lora-12gb"])
def test_what_is_pinned_is_what_host_says(start, null, preset):
    plan, before = plan_for(preset), null.state.pinned_bytes
    run, said = start(plan), predicted(plan)
    run.step()
    for phase in ("cache_text", "unload", "train", "cache_text", "train"):
        run.placer.apply(phase)
        if phase != "cache_text":
            assert null.state.pinned_bytes - before == pytest.approx(said[phase]["host"], rel=0.05)


@pytest.mark.parametrize("preset", ["wan-lora", "sdxl-lora"])
def test_offloaded_activations_pin_what_host_says_and_give_it_back(start, null, preset):
    workload = {"gradient_checkpointing": preset == "wan-lora"}
    offload = {"train": {"unet": {"offload_activations": True}}}
    plan, before = plan_for(preset, workload=workload, phases=offload), null.state.pinned_bytes
    run, said = start(plan), predicted(plan)
    stored = said["train"]["host"] - predicted(plan_for(preset, workload=workload))["train"]["host"]
    idle = null.state.pinned_bytes
    with null.settings(lag=True):
        run.train()
        assert null.state.pinned_bytes - idle == pytest.approx(stored, rel=0.05)
        run.placer.apply("unload")
    assert null.state.pinned_bytes - before == pytest.approx(said["unload"]["host"], rel=0.05)


def test_the_allocators_remainders_are_no_leak(start, tmp_path):
    run = start(plan_for("sd35-lora"))
    stats = torch.cuda.memory_stats()
    assert stats["allocated_bytes.all.current"] - stats["requested_bytes.all.current"] > 256 * MIB
    assert run.placer.check() == []
    (tmp_path / "log").write_text(json.dumps(run.placer.measure("train")))
    assert main(["audit", str(tmp_path / "log")]) == 0


def test_running_out_by_fragmentation_names_expandable_segments(start):
    plan = plan_for("wan-lora")
    run, said = start(plan), predicted(plan)
    notes = estimate(plan)["notes"]
    assert any("expandable_segments" in note and "decode" in note for note in notes)
    with (
        pytest.raises(torch.OutOfMemoryError) as caught,
        run.placer.phase("decode"),
        full_size.capacity(said["decode"]["peak"] + 256 * MIB),
    ):
        run.decode()
    assert "expandable_segments" in caught.value.__notes__[0]


def test_twenty_streamed_blocks_of_wan_take_36_uploads_a_step(null, start):
    run = start(plan_for("wan-lora", phases={"train": {"transformer": {"stream_blocks": 20}}}))
    weights = run.modules["transformer"].blocks[0].parameters()
    block = sum(weight.nbytes for weight in weights if not weight.requires_grad)
    run.step()
    with full_size.nullcuda.counting() as seen:
        run.step()
    assert seen.h2d_bytes == pytest.approx(36 * block, rel=1e-3)
