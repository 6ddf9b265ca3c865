"""`placement.fit`: the plan for this machine, with nothing left for the trainer to do."""

from __future__ import annotations

import os

from placement.errors import PlanError, quote
from placement.estimate import catalog
from placement.estimate.dry_run import Budgets, on_missing_roles
from placement.log import logger
from placement.plan.config import PlanConfig
from placement.plan.plan import Plan, config_of
from placement.report import words
from placement.runtime.memory.ram import total_ram
from placement.search import plans
from placement.search.search import Fit
from placement.units import format_size, parse_size

Size = int | float | str


def fit(plan: Plan, budget: Size | None = None, host_budget: Size | None = None) -> Plan:
    """Return the plan with the least costly changes that bring it within the budgets.

    Every change is one that a Placer carries out by itself. A budget is bytes, or text such as
    "12GB", and an allowance is kept out of each. The defaults do not depend on what is in use, so
    a resumed run gets the same plan.

    Args:
        plan: It needs a `model`, and a `workload` that describes the run.
        budget: The card's memory. The default is the accelerator's total.
        host_budget: The machine's RAM, or one rank's share of it. The default is its total, or a
            container's limit, divided among the machine's ranks.

    Raises:
        PlanError: Nothing fits. The message gives the smallest budgets that would.
    """
    if not isinstance(plan, Plan):
        raise PlanError(f"fit takes a Plan, not {quote(plan)}. Use Plan.load for a name or a file.")
    budgets = Budgets(
        _device_total(plan) if budget is None else _bytes(budget, "budget"),
        _host_share() if host_budget is None else _bytes(host_budget, "host_budget"),
    )
    document = config_of(plan).document
    if document.with_model:
        document = document.with_model()
    config = PlanConfig.of(document).amended({"workload": {"apply": True}})
    model = catalog.find_model(config, logger.info)
    for warning in on_missing_roles(config, model):
        logger.warning("fit: %s", warning)
    found = plans.search_for(config, model, budgets, may_ask_trainer=False).best()
    if not found.fits:
        raise PlanError(_nothing_fits(found, plans.search_for(config, model, budgets).best()))
    logger.info("fit: changes for %s: %d", words.budgets(found.result), len(found.changes))
    for lever, change in zip(found.choice, found.changes, strict=True):
        log = logger.info if lever.is_free else logger.warning
        log("fit: %s", change.what)
    for line in words.reading(found.result):
        logger.info("fit: %s", line)
    return Plan(found.plan)


def _bytes(size: object, what: str) -> int:
    if isinstance(size, str):
        return parse_size(size, what)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 1024 <= size < 2**60:
        raise PlanError(f"{what}: {quote(size)} is not a size. Give bytes, or text such as '12GB'.")
    return int(size)


def _device_total(plan: Plan) -> int | None:
    """With no accelerator, there is no limit but the host's."""
    from placement.runtime.memory import devices  # This brings in torch.

    device = devices.by_name(plan.device)
    if device == devices.CPU:
        return None
    if (total := devices.total(device)) is None:
        raise PlanError(f"{device} cannot say how much memory it has. Give fit a budget.")
    return total


def _host_share() -> int:
    """The ranks on one machine share its RAM."""
    return total_ram() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _nothing_fits(nearest: Fit, with_help: Fit) -> str:
    lines = [f"nothing fits {words.budgets(nearest.result)}. {plans.smallest_budgets(nearest)}"]
    overs = [(n, over) for n, phase in nearest.result["phases"].items() for over in phase["over"]]
    overs.sort(key=lambda pair: pair[1]["by"])
    worst = {over["budget"]: words.excess(name, over) for name, over in overs}
    lines += [f"At best, {line}" for line in worst.values()]
    duties = [f"- {c.what}: {c.duty}." for c in with_help.changes if c.duty]
    if duties and sum(with_help.excesses().values()) < sum(nearest.excesses().values()):
        needs = " and ".join(map(format_size, with_help.needs))
        lines += [f"The trainer could get it down to {needs}, if it did this itself:", *duties]
    lines.append(
        "To get lower, train at a smaller resolution, batch size or rank, or use a smaller "
        "optimizer, and say so in the workload."
    )
    return "\n".join(lines)
