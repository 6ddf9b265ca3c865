"""`placement.fit`: the plan for this machine, with nothing left for the trainer to do."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

import attrs

from placement.errors import PlanError, StateError, quote
from placement.estimate import cards, catalog
from placement.estimate.dry_run import Budgets, on_missing_roles
from placement.log import logger
from placement.plan.config import PlanConfig
from placement.plan.plan import Plan, config_of
from placement.report import speed, words
from placement.runtime.memory.ram import total_ram
from placement.search import plans, sizes
from placement.search.fit import Fit
from placement.units import format_size, parse_size

if TYPE_CHECKING:
    from placement.runtime.parallel.ranks import Ranks

Size = int | float | str


def fit(
    plan: Plan,
    budget: Size | None = None,
    host_budget: Size | None = None,
    card: str | int | None = None,
    *,
    link_speed: Size | None = None,
    disk_speed: Size | None = None,
    network_speed: Size | None = None,
) -> Plan:
    """Return the plan that is expected to be fastest, of those that fit and change no result.

    If there is none, it tiles and quantises as little as will do. Every change is one that a Placer
    carries out by itself. A budget is bytes, or text such as "12GB", and an allowance is kept out
    of each. The defaults do not depend on what is in use, so a resumed run gets the same plan.

    Under a launcher, with `parallel` in the plan, every rank must call it. They all get the plan
    for the smallest card and the least RAM among them, with `auto` replaced by its choice.

    Args:
        plan: It needs a `model`, and a `workload` that describes the run.
        budget: The card's memory. The default is that of `card`, or the accelerator's total.
        host_budget: The machine's RAM. The default is its total, or a container's limit. Without
            `parallel` it is one rank's share, and the default is divided among the machine's ranks.
        card: A name that `placement cards` lists, in any usual spelling. The default is the
            installed card, or an RTX 4090 if that is not listed.
        link_speed: Bytes a second, or text such as "12GB/s" or "3.0x16". The default is the card's.
        disk_speed: The same for the disk. The default is "3GB/s".
        network_speed: The same for the network between machines.

    Raises:
        PlanError: Nothing fits. The message gives the smallest budgets and the largest sizes that
            would.
    """
    if not isinstance(plan, Plan):
        raise PlanError(f"fit takes a Plan, not {quote(plan)}. Use Plan.load for a name or a file.")
    document = config_of(plan).document
    if document.with_model:
        document = document.with_model()
    config, ranks = _as_launched(PlanConfig.of(document).amended({"workload": {"apply": True}}))
    speeds = _installed_card(plan) if card is None else cards.find_card(card, "card")
    if budget is None and card is not None:
        budget = speeds.memory
        for doubt in speeds.doubts():
            logger.warning("fit: %s", doubt)
    speeds = cards.with_network(speeds, network_speed, "network_speed")
    budgets = Budgets(
        _device_total(plan) if budget is None else _bytes(budget, "budget"),
        _host_share(config) if host_budget is None else _bytes(host_budget, "host_budget"),
        cards.with_speeds(speeds, link_speed, disk_speed, ("link_speed", "disk_speed")),
    )
    if ranks:
        budgets = _least_of(ranks, budgets)
    model = catalog.find_model(config, logger.info)
    for warning in on_missing_roles(config, model):
        logger.warning("fit: %s", warning)
    found = plans.search_for(config, model, budgets, may_ask_trainer=False).best()
    if not found.fits:
        with_help = plans.search_for(config, model, budgets).best()
        smaller = plans.largest_sizes(config, model, budgets, may_ask_trainer=False)
        raise PlanError(_nothing_fits(found, with_help, smaller))
    logger.info("fit: changes for %s: %d", words.budgets(found.result), len(found.changes))
    for lever, change in zip(found.choice, found.changes, strict=True):
        log = logger.info if lever.is_free else logger.warning
        log("fit: %s", change.what)
    for line in [*speed.traffic(found.result), *speed.time(found.result)]:
        logger.info("fit: %s", line)
    return Plan(found.plan)


def _bytes(size: object, what: str) -> int:
    if isinstance(size, str):
        return parse_size(size, what)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 1024 <= size < 2**60:
        raise PlanError(f"{what}: {quote(size)} is not a size. Give bytes, or text such as '12GB'.")
    return int(size)


def _installed_card(plan: Plan) -> cards.Card:
    from placement.runtime.memory import devices  # This brings in torch.

    with contextlib.suppress(StateError):  # A plan may be fitted away from its machine.
        if card := cards.installed_card(devices.product_name(devices.by_name(plan.device))):
            return card
    logger.info("fit: no listed card is installed, so speeds are those of the %s", cards.ASSUMED)
    return cards.find_card(cards.ASSUMED, "card")


def _device_total(plan: Plan) -> int | None:
    """With no accelerator, there is no limit but the host's."""
    from placement.runtime.memory import devices  # This brings in torch.

    device = devices.by_name(plan.device)
    if device == devices.CPU:
        return None
    if (total := devices.total(device)) is None:
        raise PlanError(f"{device} cannot say how much memory it has. Give fit a budget.")
    return total


def _as_launched(plan: PlanConfig) -> tuple[PlanConfig, Ranks | None]:
    """Away from a launcher, a plan keeps the processes that it names."""
    if plan.parallel is None:
        return plan, None
    from placement import launch  # This brings in torch.
    from placement.runtime.parallel.ranks import can_join, join, launched

    if can_join():
        ranks = join(plan.device)
        return launch.with_processes(plan, ranks.size, ranks.per_machine), ranks
    return (launch.with_processes(plan, *launched()) if launched()[0] > 1 else plan), None


def _least_of(ranks: Ranks, own: Budgets) -> Budgets:
    """The smallest card and RAM of all, and the speeds of the slowest card."""
    assert own.card is not None
    answers = ranks.meet("fit a plan", (own.device, own.host, attrs.asdict(own.card)))
    devices, hosts, all_cards = zip(*answers, strict=True)
    slowest = cards.Card(**min(all_cards, key=lambda card: card["flops"]))
    return Budgets(min(filter(None, devices), default=None), min(hosts), slowest)


def _host_share(plan: PlanConfig) -> int:
    """Under `parallel`, an estimate is for the whole machine. Else its ranks divide the RAM."""
    if plan.across_ranks:
        return total_ram()
    return total_ram() // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _nothing_fits(nearest: Fit, with_help: Fit, smaller: list[sizes.Workload]) -> str:
    lines = [f"nothing fits {words.budgets(nearest.result)}. {plans.smallest_budgets(nearest)}"]
    overs = [(n, over) for n, phase in nearest.result["phases"].items() for over in phase["over"]]
    overs.sort(key=lambda pair: pair[1]["by"])
    worst = {over["budget"]: words.excess(name, over) for name, over in overs}
    lines += [f"At best, {line}" for line in worst.values()]
    duties = [f"- {c.what}: {c.duty}." for c in with_help.changes if c.duty]
    if duties and sum(with_help.excesses().values()) < sum(nearest.excesses().values()):
        needs = " and ".join(map(format_size, with_help.needs))
        lines += [f"The trainer could get it down to {needs}, if it did this itself:", *duties]
    lines += speed.smaller_sizes(smaller)
    lines.append("A smaller rank or optimizer gets lower too. Say what you change in the workload.")
    return "\n".join(lines)
