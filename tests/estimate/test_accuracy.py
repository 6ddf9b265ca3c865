"""Predicted memory against that of real pipelines, and of the examples' own loops."""

import narrow
import published
import pytest
import simdev
import workout
from planning import amended, estimate, model_of
from support import LORA, allocated

from placement import Plan
from placement.estimate import dry_run
from placement.estimate.memory import tally
from placement.plan.plan import config_of
from placement.runtime.memory.fingerprint import FingerprintBatch
from placement.search import plans

WORKLOAD = {"resolution": [64, 128], "text_tokens": 77, "lora_rank": 8, "batch_size": 1}
MIXED = {"dtypes": {"frozen": "bf16", "trainable": "fp32"}, "workload": {"autocast": "bf16"}}
CHECKPOINTED = {"workload": {"gradient_checkpointing": True}}
STREAMED = {"phases": {"train": {"unet": {"stream_blocks": 6, "offload_activations": True}}}}
INVERSION = {"flags": {**dict.fromkeys(LORA, False), "train_embedding": True}}
CONTROLNET = {"flags": {"train_lora": False, "train_adapter": True}}
UNCACHED = {"flags": {"cached_latents": False, "unload_text_encoder": False}}
ROLES = ("text_encoder", "unet", "adapter", "vae")
ON_DEMAND = {"phases": {"sample": {role: {"device": "on_demand"} for role in ROLES}}}
CASES = {
    **{family: (family, CHECKPOINTED) for family in narrow.WORKED_OUT},
    "wan21-t2v-1.3b": ("wan21-t2v-1.3b", {"workload": {"frames": 21, "resolution": 32}}),
    "mixed precision": ("flux1-dev", MIXED, CHECKPOINTED),
    "batch": ("sd35-large", {"workload": {"batch_size": 3}}),
    "full": ("sdxl", {"flags": {"train_lora": False}}),
    "controlnet": ("sdxl", CONTROLNET),
    "inversion": ("sd15", INVERSION),
    "streamed": ("flux1-dev", STREAMED),
    "on demand": ("sd35-medium", ON_DEMAND),
    "on demand with a ControlNet": ("sd15", CONTROLNET, ON_DEMAND),
    "on demand in train": ("sdxl", UNCACHED, {"phases": {"train": ON_DEMAND["phases"]["sample"]}}),
    "tiled": ("sdxl", {"workload": {"apply": True, "vae_tiling": True}}),
}


def narrowed_plan(folder, device, family, *layers):
    found = narrow.specs(family)
    model = narrow.write_configs(folder, found)
    plan = Plan.from_dict(
        {"model": model, "device": str(device), "flags": LORA, "workload": WORKLOAD}
    )
    for layer in layers:
        plan = amended(plan, layer)
    return plan, found


def predicted(result, figure):
    return {name: phase["memory"][figure] for name, phase in result["phases"].items()}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_phase_is_within_3_percent(sim, tmp_path, monkeypatch, case):
    if "on demand" in case:  # Where there is room, a visit takes up to 4 MiB for fingerprints.
        monkeypatch.setattr(FingerprintBatch, "add_if_room", lambda *_: False)
    plan, found = narrowed_plan(tmp_path, sim, *CASES[case])
    result = estimate(plan)
    measured = workout.Workout(CASES[case][0], found, plan, sim).run()
    assert predicted(result, "peak") == pytest.approx(measured.peaks, rel=0.03)
    host = predicted(result, "host")
    assert host == pytest.approx({p: found.used for p, found in measured.host.items()}, rel=0.01)
    assert host == pytest.approx({p: found.taken for p, found in measured.host.items()}, rel=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("example", workout.EXAMPLES)
def test_the_examples_own_loops_are_within_3_percent(sim, tmp_path, example):
    plan, peaks = workout.run_example(example, tmp_path, sim)
    said = workout.predicted_for_example(estimate(plan))
    assert {"train", "cache_latents"} < peaks.keys()
    assert {phase: said[phase] for phase in peaks} == pytest.approx(peaks, rel=0.03)


@pytest.mark.parametrize(("model", "workload", "checkpointing", "gib"), published.PEAKS)
def test_published_gpu_peaks_are_within_5_percent(model, workload, checkpointing, gib):
    assert published.predicted_gib(model, workload, checkpointing) == pytest.approx(gib, rel=0.05)


@pytest.mark.slow
def test_every_fitted_plan_trains_and_samples_under_its_budget(sim, tmp_path, monkeypatch):
    # The simulated device has no context or fragmentation, so only the error is allowed for.
    monkeypatch.setattr(tally, "allowance", lambda *_: 0)
    plan, found = narrowed_plan(tmp_path, sim, "flux1-dev", UNCACHED)
    plan, model = config_of(plan), model_of(plan)
    budget, kinds = plans.search_for(plan, model, dry_run.Budgets(2**40)).best().needs[0], set()
    while (fitted := plans.search_for(plan, model, dry_run.Budgets(budget)).best()).fits:
        kinds |= {change.what.split()[0] for change in fitted.changes}
        with simdev.capacity(allocated() + budget * 103 // 100):
            peaks = workout.Workout("flux1-dev", found, Plan(fitted.plan), sim).run().peaks
        assert max(peaks.values()) <= budget * 1.03
        budget = budget * 2 // 3
    assert kinds >= {"Cache", "Sample", "Checkpoint", "Stream", "Quantise"}
