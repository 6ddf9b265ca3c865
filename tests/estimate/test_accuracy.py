"""Predicted peaks against measured ones. No trace is made at the sizes that are measured."""

import narrow
import published
import pytest
import simdev
from support import LORA, allocated

from placement import Plan
from placement.estimate import catalog, fit, memory
from placement.policy.plan import amended

WORKLOAD = {"resolution": [64, 128], "text_tokens": 24, "lora_rank": 8, "batch_size": 1}
MIXED = {"dtypes": {"frozen": "bf16", "trainable": "fp32"}, "workload": {"autocast": "bf16"}}
CHECKPOINTED = {"workload": {"gradient_checkpointing": True}}
STREAMED = {"phases": {"train": {"unet": {"stream_blocks": 6, "offload_activations": True}}}}
INVERSION = {"flags": {**dict.fromkeys(LORA, False), "train_embedding": True}}
CASES = {
    **{family: (family, CHECKPOINTED) for family in narrow.FAMILIES},
    "wan21-t2v-1.3b": ("wan21-t2v-1.3b", {"workload": {"frames": 21, "resolution": 32}}),
    "mixed precision": ("flux1-dev", MIXED, CHECKPOINTED),
    "batch": ("sd35-large", {"workload": {"batch_size": 3}}),
    "full": ("sdxl", {"flags": {"train_lora": False}}),
    "controlnet": ("sdxl", {"flags": {"train_lora": False, "train_adapter": True}}),
    "inversion": ("sd15", INVERSION),
    "streamed": ("flux1-dev", STREAMED),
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


def measured(plan, found, device):
    before = allocated()
    peaks = narrow.Workout(narrow.make_placer(plan, found), plan, device).peaks()
    return {phase: peak - before for phase, peak in peaks.items()}


@pytest.mark.parametrize("case", CASES)
def test_every_phase_is_within_3_percent(sim, tmp_path, case):
    plan, found = narrowed_plan(tmp_path, sim, *CASES[case])
    result = memory.estimate(plan, catalog.find_model(plan))
    predicted = {name: phase["memory"]["peak"] for name, phase in result["phases"].items()}
    assert predicted == pytest.approx(measured(plan, found, sim), rel=0.03)


@pytest.mark.parametrize(("model", "workload", "checkpointing", "gib"), published.PEAKS)
def test_published_gpu_peaks_are_within_5_percent(model, workload, checkpointing, gib):
    assert published.predicted_gib(model, workload, checkpointing) == pytest.approx(gib, rel=0.05)


def test_every_fitted_plan_trains_and_samples_under_its_budget(sim, tmp_path, monkeypatch):
    # The simulated device has no context or fragmentation, so only the error is allowed for.
    monkeypatch.setattr(memory, "allowance", lambda peak, activations: peak * 3 // 100)
    uncached = {"flags": {"cached_latents": False, "unload_text_encoder": False}}
    plan, found = narrowed_plan(tmp_path, sim, "flux1-dev", uncached)
    model = catalog.find_model(plan)
    budget, kinds = fit.fit(plan, model, memory.Budgets(2**40)).needs.device, set()
    while (fitted := fit.fit(plan, model, memory.Budgets(budget))).fits:
        kinds |= {change.what.split()[0] for change in fitted.changes}
        with simdev.capacity(allocated() + budget):
            assert max(measured(fitted.plan, found, sim).values()) <= budget
        budget = budget * 3 // 4
    assert kinds >= {"Cache", "Split", "Checkpoint", "Stream", "Quantise"}
