"""`fit` for several cards."""

import pytest
from planning import model_of

from placement import Plan
from placement.estimate.cards import find_card
from placement.estimate.dry_run import Budgets
from placement.plan.plan import config_of
from placement.search.plans import search_for
from placement.units import GIB

slow = pytest.mark.slow


def best(preset, way, ranks, gib, ram, may_ask_trainer=True):
    plan = Plan.load(preset, parallel=way, workload={"processes": ranks} if ranks else {})
    budgets = Budgets(gib * GIB, ram and ram * GIB, find_card("4090", ""))
    return search_for(config_of(plan), model_of(plan), budgets, may_ask_trainer).best()


@pytest.mark.parametrize(
    ("preset", "ranks", "gib", "ram", "way"),
    [
        ("flux-lora", 1, 48, 64, "auto"),
        ("flux-lora", 4, 48, 64, "replicate"),
        # Two replicas would hold 2 x 2 x 20 GiB of weights and gradients in RAM.
        pytest.param("flux-full", 2, 12, 64, "shard", marks=slow),
        pytest.param("flux-lora", 2, 24, 64, "replicate", marks=slow),
        pytest.param("flux-lora", 2, 12, 256, "replicate", marks=slow),
        pytest.param("flux-full", 8, 24, 64, "shard", marks=slow),
        pytest.param("flux-full", 8, 24, None, "shard", marks=slow),
        pytest.param("flux-full-24gb", 2, 24, 64, "shard", marks=slow),
        # Only a quantised model fits these as shards, and replicas can read from the disk.
        pytest.param("qwen-image-lora", 2, 8, 32, "replicate", marks=slow),
    ],
)
def test_fit_writes_its_choice_and_changes_no_result_if_either_way_allows(
    preset, ranks, gib, ram, way
):
    found = best(preset, "auto", ranks, gib, ram)
    assert found.fits and not found.is_lossy
    assert Plan(found.plan).to_dict()["parallel"] == way


@slow
@pytest.mark.parametrize("ranks", [2, None])
def test_a_sharded_model_gets_neither_fp8_nor_the_disk(ranks):
    """In 16 bits, its 22 GiB are too many for this RAM."""
    found = best("flux-lora", "shard", ranks, 8, 16, may_ask_trainer=False)
    assert found.fits and found.plan.quantization("transformer") == "nf4"
    assert not found.result["phases"]["train"]["components"]["transformer"]["disk_blocks"]


@slow
@pytest.mark.parametrize(("ranks", "in_backward"), [(1, True), (None, False)])
def test_replicas_never_step_in_backward(ranks, in_backward):
    found = best("flux-full", "replicate", ranks, 24, 32)
    assert found.result["phases"]["train"]["step_in_backward"] == found.fits == in_backward
