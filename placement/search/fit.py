"""Searching for the least costly changes that bring a plan within its budgets."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from placement.errors import PlanError
from placement.estimate.catalog import Model
from placement.estimate.dry_run import Budgets, estimate
from placement.estimate.memory.layout import RUNNING
from placement.estimate.result import Result, largest_needs
from placement.log import logger
from placement.plan import schema
from placement.plan.plan import Plan, amended, quantization_of
from placement.plan.quantization import FP8, NF4
from placement.plan.stepping import why_not_stream_trainable
from placement.plan.streaming import BUFFERS
from placement.search import remedies
from placement.search.remedies import Remedy, Streaming
from placement.units import GIB, MIB, format_size

DESKTOP = GIB // 2
"""What is left free on the card for a desktop, where more streamed blocks can buy it."""
SEVERALFOLD = 3


@attrs.frozen
class Fit:
    """A plan with some remedies applied, and its dry run."""

    plan: Plan
    result: Result
    changes: Sequence[Remedy]

    @property
    def fits(self) -> bool:
        return bool(self.result["fits"])

    @property
    def is_known(self) -> bool:
        return _is_known(self.result)

    @property
    def upload_bytes(self) -> int:
        return self.result["phases"]["train"]["cost"]["upload_bytes"] or 0

    @property
    def is_lossy(self) -> bool:
        return any(change.lossy for change in self.changes)

    @property
    def is_over_device(self) -> bool:
        phases = self.result["phases"].values()
        return any(over["budget"] == "device" for phase in phases for over in phase["over"])

    @property
    def needs(self) -> Budgets:
        """The smallest budgets that it fits, rounded up to how sizes are printed."""
        device, host = largest_needs(self.result)
        return Budgets(_round_up(device), _round_up(host))

    @property
    def smallest_budgets(self) -> str:
        """What to say when this is the nearest that any plan comes."""
        device, host = format_size(self.needs.device), format_size(self.needs.host)
        ending = ", after changes that alter the results." if self.is_lossy else "."
        sizes = f"{device} on the device, with {host} on the host"
        if remedies.is_fine_tune(self.result) and (why := why_not_stream_trainable(self.plan)):
            ending += f" stream_trainable would need less, but it {why}."
        return f"The smallest budgets that would: {sizes}{ending}"


def _round_up(size: int) -> int:
    unit = GIB / 100 if size >= GIB else MIB / 10
    return math.ceil(math.ceil(size / unit) * unit)


def _is_known(result: Result) -> bool:
    return not any(None in phase["memory"].values() for phase in result["phases"].values())


def with_desktop(budgets: Budgets) -> Budgets:
    return attrs.evolve(budgets, device=budgets.device and max(1, budgets.device - DESKTOP))


def cuts_traffic(found: Fit, other: Fit) -> bool:
    return other.fits and SEVERALFOLD * other.upload_bytes <= found.upload_bytes


def quantized_alternative(
    plan: Plan, model: Model, budgets: Budgets, found: Fit
) -> tuple[str, Fit] | None:
    """A quantisation of the denoiser, and the plan with it, if a step then moves far less."""
    if not found.upload_bytes or any(quantization_of(found.plan, n) for n in _denoisers(model)):
        return None
    plan = _applied_if_unsaid(plan)
    for method in (FP8, NF4):
        for change in remedies.quantizing(plan, found.result, "unet", method):
            other = fit(amended(plan, change.data), model, budgets)
            if cuts_traffic(found, other):
                return method, other
    return None


def _denoisers(model: Model) -> list[str]:
    return model.roles.addressed("unet", model.tables)


def _applied_if_unsaid(plan: Plan) -> Plan:
    """A plan that says `quantize` without `apply` is of a trainer that quantises in its own way."""
    if plan.workload.apply is None and not plan.workload.quantize:
        return amended(plan, {"workload": {"apply": True}})
    return plan


def fit(plan: Plan, model: Model, budgets: Budgets, may_ask_trainer: bool = True) -> Fit:
    """The plan that fits, or else the one that comes nearest."""

    def is_allowed(changes: Sequence[Remedy]) -> bool:
        return may_ask_trainer or not any(change.duty for change in changes)

    plan = _applied_if_unsaid(plan)
    start = estimate(plan, model, budgets)
    if not _is_known(start):
        raise PlanError(" ".join(["cannot fit a plan whose memory is not known.", *start["notes"]]))
    search = _Search(plan, model, budgets)
    lossless = [change for change in remedies.lossless(plan, start) if is_allowed([change])]
    for lossy, residence, stepping, count in itertools.product(
        remedies.lossy(plan, model, start),
        filter(is_allowed, remedies.residences(plan, start)),
        filter(is_allowed, remedies.steppings(plan, start)),
        range(len(lossless) + 1),
    ):
        if found := search.attempt([*lossless[:count], *stepping, *residence, *lossy]):
            return search.leave_room(search.polish(found))
    return min(search.tried, key=search.distance)


@attrs.define
class _Search:
    """Tries remedies on one plan. `tried` has every attempt whose memory is known, in order."""

    plan: Plan
    model: Model
    budgets: Budgets
    tried: list[Fit] = attrs.field(factory=list)

    def evaluate(self, changes: Sequence[Remedy]) -> Fit:
        data: dict[str, Any] = {}
        # Earlier changes win: a phase that one removed must not come back through a later one.
        for layer in (*(c.beneath for c in changes), *(c.data for c in changes[::-1])):
            data = schema.merge(data, layer)
        plan = amended(self.plan, data)
        found = Fit(plan, estimate(plan, self.model, self.budgets), changes)
        logger.debug("fit tries %s: fits is %s", [c.what for c in changes], found.result["fits"])
        if found.is_known:
            self.tried.append(found)
        return found

    def attempt(self, changes: Sequence[Remedy]) -> Fit | None:
        """Try these changes, streaming no more blocks than the device needs."""
        found = self.evaluate(changes)
        if found.is_over_device:
            return None
        for index, change in list(enumerate(changes))[::-1]:
            if change.streaming:
                found = self._fewest(found, index, change.streaming.blocks, change.streaming.change)
        return found if found.fits else None

    def _fewest(self, found: Fit, index: int, most: int, change: Callable[[int], Remedy]) -> Fit:
        def with_count(count: int) -> Fit:
            changes = list(found.changes)
            changes[index] = change(count)
            return self.evaluate(changes)

        counts = [n for n in range(most) if not 0 < n <= BUFFERS]  # So few would save nothing.
        at = bisect.bisect(counts, False, key=lambda n: not with_count(n).is_over_device)
        return with_count(counts[at]) if at < len(counts) else found

    def polish(self, found: Fit) -> Fit:
        """Drop what later changes made needless, and stream in `train` only what it needs."""
        for change in found.changes[::-1]:
            fewer = self.evaluate([other for other in found.changes if other is not change])
            if fewer.fits:
                found = fewer
        for index, change in enumerate(found.changes):
            if change.streaming:
                found = self._lighten_train(found, index, change.streaming)
        return found

    def leave_room(self, found: Fit) -> Fit:
        """Stream further blocks of what streams already, if that leaves a desktop its share."""
        tighter = _Search(self.plan, self.model, with_desktop(self.budgets))
        if not any(c.streaming for c in found.changes) or tighter.evaluate(found.changes).fits:
            return found
        most = [c.streaming.change(c.streaming.blocks) if c.streaming else c for c in found.changes]
        roomy = tighter.attempt(most)
        return self.evaluate(tighter.polish(roomy).changes) if roomy else found

    def _lighten_train(self, found: Fit, index: int, streaming: Streaming) -> Fit:
        component = found.result["phases"]["train"]["components"][streaming.name]
        count = component["stream_blocks"]
        if component["device"] not in RUNNING:
            return found
        lighter = self._fewest(found, index, count, lambda fewer: streaming.change(count, fewer))
        return lighter if lighter.fits else found

    def distance(self, found: Fit) -> tuple[int, ...]:
        """Keep to one budget if any plan does, and to the host's before the device's."""
        device, host = found.needs.device or 0, found.needs.host or 0
        over_device = max(0, device - (self.budgets.device or device))
        over_host = max(0, host - (self.budgets.host or host))
        exceeded = bool(over_device) + bool(over_host)
        return exceeded, bool(over_host), over_device, over_host, found.is_lossy, host
