"""The one-script example, unchanged, on simulated cards from a roomy one to the smallest."""

import bisect
import contextlib
from pathlib import Path
from typing import NamedTuple

import narrow
import pytest
import simdev
import torch
import train_lora
from planning import estimate
from support import allocated

import placement
from placement.estimate.memory.allowance import allowance
from placement.estimate.result import largest_needs


class CardRun(NamedTuple):
    asked: placement.Plan
    plan: placement.Plan
    result: dict
    predicted: int
    peak: int
    output: Path


def run_on(budget, model, output, options):
    """The allowance would hide everything on a narrow model, so the card has only 3% to spare."""
    floor, seen, card = allocated(), [], contextlib.ExitStack()

    def fit(asked, *budgets, fit=placement.fit):
        plan = fit(asked, *budgets)
        result = estimate(plan)
        predicted = max(phase["memory"]["peak"] for phase in result["phases"].values())
        card.enter_context(simdev.capacity(floor + predicted * 103 // 100))
        seen.extend((asked, plan, result, predicted))
        return plan

    arguments = ["--model", model, "--output", output, "--budget", f"{budget} B", *options]
    torch.accelerator.reset_peak_memory_stats()
    with card, pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "fit", fit)
        train_lora.main(list(map(str, arguments)))
    return CardRun(*seen, torch.accelerator.max_memory_allocated() - floor, output)


def accepts(plan, budget):
    try:
        placement.fit(plan, budget)
    except placement.PlanError:
        return False
    return True


def at_five_budgets(family, folder, *options):
    model = folder / "model"
    narrow.pipeline(family, narrow.modules(narrow.specs(family))).save_pretrained(model)
    options = ["--steps", 2, "--sample-steps", 2, "--text-tokens", narrow.TOKENS, *options]
    runs = [run_on(2**40, model, folder / "0", options)]
    asked, fixed = runs[0].asked, allowance(0)
    most = largest_needs(runs[0].result)[0] - fixed
    budgets = range(0, most, 4096)
    least = budgets[bisect.bisect(budgets, False, key=lambda size: accepts(asked, fixed + size))]
    for step in (3, 2, 1, 0):
        budget = fixed + round(least * (most / least) ** (step / 4))
        runs.append(run_on(budget, model, folder / str(4 - step), options))
    return runs
