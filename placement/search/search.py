"""The one search, which finds the levers that bring a plan or a job within its budgets."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

from placement.errors import PlanError
from placement.estimate.result import Cost, Result, device_need, largest_needs
from placement.log import logger
from placement.plan.config import PlanConfig
from placement.search.levers import Change, Choice, Lever, Levers, furthest
from placement.units import GIB, MIB

DESKTOP = GIB // 2
"""What is left free on the card for a desktop, if a higher count of streamed blocks gives it."""
SEVERALFOLD = 3

Excesses = Mapping[tuple[str, str], int]
"""The bytes by which a phase is over the `device` or the `host` budget, where it is."""


@attrs.frozen
class Fit:
    """Some levers pulled, the plan that results, and its dry run."""

    plan: PlanConfig
    result: Result
    choice: Choice = attrs.field(factory=dict)

    @property
    def changes(self) -> list[Change]:
        return [lever.steps[step] for lever, step in self.choice.items()]

    @property
    def fits(self) -> bool:
        return bool(self.result["fits"])

    @property
    def is_known(self) -> bool:
        return not any(None in phase["memory"].values() for phase in self.result["phases"].values())

    @property
    def is_lossy(self) -> bool:
        return not all(lever.is_free for lever in self.choice)

    @property
    def upload_bytes(self) -> int:
        return self.cost["upload_bytes"] or 0

    @property
    def cost(self) -> Cost:
        return self.result["phases"]["train"]["cost"]

    @property
    def host_in_train(self) -> int:
        return self.result["phases"]["train"]["memory"]["host"] or 0

    @property
    def needs(self) -> tuple[int, int]:
        """The smallest card and RAM that it fits, rounded up to how sizes are printed."""
        device, host = largest_needs(self.result)
        return _round_up(device), _round_up(host)

    def excess(self, budget: str, spare: int = 0) -> int:
        """The bytes by which the phases, taken together, are over one budget."""
        return sum(by for (_, side), by in self.excesses(spare).items() if side == budget)

    def excesses(self, spare: int = 0) -> Excesses:
        """`spare` bytes of the card are to stay free."""
        found, card = {}, self.result["budget"]
        for name, phase in self.result["phases"].items():
            for over in phase["over"]:
                found[name, over["budget"]] = over["by"]
            need = (device_need(phase["memory"]) or 0) + spare
            if card and need > card:
                found[name, "device"] = need - card
        return found


def _round_up(size: int) -> int:
    unit = GIB / 100 if size >= GIB else MIB / 10
    return math.ceil(math.ceil(size / unit) * unit)


Objective = Callable[[Iterator[Fit]], Fit | None]
"""Picks one of the plans that fit at the same price. They come with ever more levers pulled."""


def least_change(fitting: Iterator[Fit]) -> Fit | None:
    """The first. Each is worked out only when it is asked for, so this tries no others."""
    return next(fitting, None)


@attrs.define
class Search:
    """Tries levers on one plan or job. It remembers each attempt, as `None` if it was refused."""

    levers: Levers
    evaluate: Callable[[Choice], Fit]
    distance: Callable[[Fit], Any]
    """Ranks the attempts, if none fits."""
    objective: Objective = least_change
    _tried: dict[object, Fit | None] = attrs.field(factory=dict, init=False)

    def best(self) -> Fit:
        """What fits at the lowest price, or else the attempt that came nearest."""
        for costly in self.levers.costly:
            if found := self.objective(self._fitting(costly)):
                return self._with_welcome(found)
        return min(filter(None, self._tried.values()), key=self.distance)

    def _with_welcome(self, found: Fit) -> Fit:
        """Free the RAM that training has no use for, if it is much and costs a step nothing."""
        for lever in self.levers.free:
            if lever in found.choice or not (lever.is_welcome and lever.is_welcome(found.result)):
                continue
            other = self._try({**found.choice, lever: 0})
            if other and other.fits and other.cost == found.cost:
                found = other if other.host_in_train + GIB <= found.host_in_train else found
        return found

    def quantized(self, found: Fit) -> Fit | None:
        """Another choice beside `found`, if quantising the denoiser makes a step move far less."""
        paid = [lever for lever in found.choice if not lever.is_free]
        is_quantized = any(lever.quantizes_denoiser for lever in paid)
        if is_quantized or not (found.fits and found.upload_bytes):
            return None
        for lever in self.levers.quantizers:
            other = self.objective(self._fitting([*paid, lever], kept=[lever]))
            if other and SEVERALFOLD * other.upload_bytes <= found.upload_bytes:
                return other
        return None

    def _fitting(self, costly: Sequence[Lever], kept: Collection[Lever] = ()) -> Iterator[Fit]:
        for pulled in self._attempts(costly):
            if not self._fitted(pulled.choice):
                continue
            choice = pulled.choice
            for lever in reversed(costly):  # More streamed blocks may make one of these needless.
                if lever not in kept and self._fitted(_without(choice, lever)):
                    choice = _without(choice, lever)
            if found := self._trimmed(choice, kept):
                yield self._leaving_room(found, choice, kept)

    def _fitted(self, choice: Choice, spare: int = 0) -> Fit | None:
        """With these levers, and each count as low as the card allows, if that fits the RAM."""
        if not (found := self._try(choice)) or found.excess("device", spare):
            return None
        counts = [lever for lever in reversed(list(choice)) if lever.is_count]
        for lever in (lever for lever in counts if lever.saves == "device"):
            found = self._lowest(found, lever, lambda other: not other.excess("device", spare))
        return found if found.fits else None

    def _trimmed(self, choice: Choice, kept: Collection[Lever], spare: int = 0) -> Fit | None:
        """The same, less the levers that it can do without, unless they are to be `kept`."""
        found = self._fitted(choice, spare)
        return found and self.relaxed(found, [each for each in choice if each not in kept], spare)

    def _attempts(self, costly: Sequence[Lever]) -> Iterator[Fit]:
        """These levers with ever more of the free ones, each as far as it goes."""
        for last_resorts in self.levers.last_resorts:
            paid = self._accepted([*last_resorts, *costly])
            if found := self._try(paid):
                yield found
            free: Choice = {}
            for lever in self.levers.free:
                more = {**free, **furthest([lever])}
                if found := self._try({**more, **paid}):
                    free = more
                    yield found

    def _accepted(self, levers: Sequence[Lever]) -> Choice:
        """These levers at their furthest, less those that cannot go with the ones before them."""
        if self._try(furthest(levers)):
            return furthest(levers)
        accepted: list[Lever] = []
        for lever in levers:
            if self._try(furthest([*accepted, lever])):
                accepted.append(lever)
        return furthest(accepted)

    def relaxed(self, found: Fit, levers: Sequence[Lever], spare: int = 0, slack: int = 0) -> Fit:
        """Drop or lower each of these levers, the costliest first.

        No phase may end further over a budget than it was, by more than `slack` bytes.
        """
        limits = {where: by + slack for where, by in found.excesses(spare).items()}

        def is_as_near(other: Fit) -> bool:
            return all(by <= limits.get(where, 0) for where, by in other.excesses(spare).items())

        for lever in reversed(levers):
            without = self._try(_without(found.choice, lever))
            if without and is_as_near(without):
                found = without
            else:
                found = self._lowest(found, lever, is_as_near)
        return found

    def _lowest(self, found: Fit, lever: Lever, is_enough: Callable[[Fit], bool]) -> Fit:
        """`found` with this lever at the lowest step that is enough."""

        def at_step(step: int) -> Fit | None:
            other = self._try({**found.choice, lever: step})
            return other if other and is_enough(other) else None

        lower = range(found.choice[lever])
        return at_step(bisect.bisect(lower, False, key=lambda n: bool(at_step(n)))) or found

    def _leaving_room(self, found: Fit, pulled: Choice, kept: Collection[Lever]) -> Fit:
        """Leave a desktop its share, if blocks are streamed anyway. The script gets no new duty."""
        usable = [lever for lever in pulled if lever in found.choice or not lever.steps[-1].duty]
        if any(lever.is_count for lever in found.choice):
            for levers in (list(found.choice), usable):
                if roomy := self._trimmed(furthest(levers), kept, DESKTOP):
                    return self._refined(roomy, DESKTOP)
        return self._refined(found, 0)

    def _refined(self, found: Fit, spare: int) -> Fit:
        """Put each lever's finer one in its place, where a step then uploads less."""
        for lever, step in found.choice.items():
            if lever.finer is None:
                continue
            finer = lever.finer(step)
            swapped = {finer if each is lever else each: n for each, n in found.choice.items()}
            if same := self._try({**swapped, **furthest([finer])}):
                lighter = self.relaxed(same, [finer], spare)
                found = min(found, lighter, key=lambda fit: fit.upload_bytes)
        return found

    def _try(self, choice: Choice) -> Fit | None:
        key = tuple(choice.items())
        if key not in self._tried:
            changes = [lever.steps[step].what for lever, step in key]
            try:
                found = self.evaluate(choice)
            except PlanError as error:  # The trainer, or another setting, rules it out.
                logger.debug("fit cannot try %s: %s", changes, error)
                self._tried[key] = None
            else:
                logger.debug("fit tries %s: fits is %s", changes, found.result["fits"])
                self._tried[key] = found if found.is_known else None
        return self._tried[key]


def _without(choice: Choice, lever: Lever) -> Choice:
    return {other: step for other, step in choice.items() if other is not lever}
