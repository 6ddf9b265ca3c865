"""The search that plans and jobs share, on the levers of real plans."""

import itertools

import attrs
import pytest
from planning import model_of

from placement import Plan
from placement.estimate.dry_run import Budgets
from placement.plan.plan import config_of
from placement.search import plans
from placement.search.levers import Change, Lever
from placement.units import GIB


def search_for(preset, device, host=None):
    plan = Plan.load(preset)
    return plans.search_for(config_of(plan), model_of(plan), Budgets(device * GIB, host))


@pytest.mark.parametrize(("device", "host"), [(8, None), (12, 32 * GIB), (12, 16 * GIB)])
def test_no_lever_of_the_answer_can_be_left_out(device, host):
    search = search_for("flux-lora", device, host)
    found = search.best()
    assert found.fits and len(found.choice) > 1
    for fewer in map(dict, itertools.combinations(found.choice.items(), len(found.choice) - 1)):
        other = search.evaluate(fewer)
        assert other.excesses(spare=GIB // 2) or other.host_in_train > found.host_in_train + GIB


def test_an_objective_chooses_among_the_plans_that_change_no_result():
    def least_ram(fitting):
        return min(fitting, key=lambda found: found.needs[1], default=None)

    # Blocks that are streamed take RAM. A last lever makes that needless, but is not the first fit.
    search = search_for("flux-lora", 24)
    data = {"workload": {"quantize": {"transformer": "fp8"}}}
    levers = attrs.evolve(search.levers, last_resorts=[[], [Lever([Change("Shrink it", data)])]])
    first = attrs.evolve(search, levers=levers).best()
    chosen = attrs.evolve(search, levers=levers, objective=least_ram).best()
    assert first.fits and chosen.fits and chosen.needs[1] < first.needs[1]


def test_a_lever_that_is_refused_is_passed_over():
    search = search_for("flux-lora", 12)
    expected = search.best().plan.document.data
    refused = Lever([Change("Train nothing", {"flags": {"train_unet": False}})])
    levers = attrs.evolve(search.levers, free=[refused, *search.levers.free])
    assert attrs.evolve(search, levers=levers).best().plan.document.data == expected
