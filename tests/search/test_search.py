"""The search that plans and jobs share, on the levers of real plans."""

import itertools

import attrs
import pytest
import sweeps
from planning import model_of

from placement import Plan, fit
from placement.estimate.cards import find_card
from placement.estimate.dry_run import Budgets
from placement.plan.plan import config_of
from placement.search import plans
from placement.search.levers import Change, Lever
from placement.units import GIB

CARD = find_card("4090", "card")


def search_for(preset, device, host=None):
    plan = Plan.load(preset)
    return plans.search_for(config_of(plan), model_of(plan), Budgets(device * GIB, host, CARD))


@pytest.mark.parametrize(("device", "host"), [(8, None), (12, 32 * GIB), (12, 16 * GIB)])
def test_no_lever_of_the_answer_can_be_left_out(device, host):
    search = search_for("flux-lora", device, host)
    found = search.best()
    assert found.fits and len(found.choice) > 1
    for fewer in map(dict, itertools.combinations(found.choice.items(), len(found.choice) - 1)):
        other = search.evaluate(fewer)
        assert other.excesses(spare=GIB // 2) or other.host_in_train > found.host_in_train + GIB


@pytest.mark.parametrize(
    ("preset", "card", "ram"),
    [
        ("flux-lora", "RTX 4060", 64),  # Offloading every activation beats checkpointing.
        pytest.param("sdxl-lora", "RTX 3060", 32, marks=pytest.mark.slow),
        pytest.param("qwen-image-lora", "RTX 4090", 24, marks=pytest.mark.slow),
        pytest.param("sdxl-full", "RTX 4090", 64, marks=pytest.mark.slow),
    ],
)
def test_no_plan_of_a_sweep_is_much_faster(preset, card, ram):
    """benchmarks/fastest.py has more of these."""
    plan = fit(Plan.load(preset), host_budget=ram * GIB, card=card)
    assert sweeps.seconds_of(plan, card, ram) <= 1.03 * sweeps.fastest(preset, card, ram)


def test_a_lever_that_is_refused_is_passed_over():
    search = search_for("flux-lora", 12)
    expected = search.best().plan.document.data
    refused = Lever([Change("Train nothing", {"flags": {"train_unet": False}})])
    levers = attrs.evolve(search.levers, free=[refused, *search.levers.free])
    assert attrs.evolve(search, levers=levers).best().plan.document.data == expected
