"""The one search, which finds the fastest way to bring a plan or a job within its budgets."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import attrs

from placement.errors import PlanError
from placement.log import logger
from placement.search.fit import DESKTOP, Fit
from placement.search.levers import Choice, Lever, Levers, furthest
from placement.units import GIB

FASTER = 1.01
"""A smaller gain in speed is not worth a change."""
MUCH_FASTER = 1.5
RAM_FOR_SPEED = 32 * GIB
"""With no budget for the RAM, a plan does not need more than this just to be faster."""


@attrs.define
class Search:
    """Tries levers on one plan or job. It remembers each attempt, as `None` if it was refused."""

    levers: Levers
    evaluate: Callable[[Choice], Fit]
    distance: Callable[[Fit], Any]
    """Ranks the attempts, if none fits."""
    slower_for_desktop: float = math.inf
    """How many times as long a step may take, to leave a desktop its share."""
    _tried: dict[object, Fit | None] = attrs.field(factory=dict, init=False)
    _last_steps: dict[Lever, int] = attrs.field(factory=dict, init=False)
    """Where each count was last found to be enough. The next answer is often the same."""

    def best(self) -> Fit:
        """The fastest of what fits at the lowest price, or else the attempt that came nearest."""
        for costly in self.levers.costly:
            if found := self.best_with(costly):
                return found
        return self.nearest()

    def best_with(self, costly: Sequence[Lever]) -> Fit | None:
        """The fastest of what fits with no other levers that change the results than these."""
        found = self._first_to_fit(costly)
        return found and self._with_welcome(self._leaving_room(self._fastest(found)))

    def nearest(self) -> Fit:
        """The best of the attempts so far, if none fits."""
        return min(filter(None, self._tried.values()), key=self.distance)

    def can_fit(self) -> bool:
        """A quick answer, from every lever at once. If it is yes, `best` finds a plan."""
        ends = (self.levers.costly[-1], self.levers.costly[0])
        for costly, last_resorts in itertools.product(ends, self.levers.last_resorts):
            paid = self._accepted([*last_resorts, *costly])
            if self._fitted(self._ordered(self._accepted([*paid, *self.levers.free]))):
                return True
        return False

    def quantized(self, found: Fit) -> Fit | None:
        """Another choice beside `found`, if quantising the denoiser makes a step much faster."""
        paid = [lever for lever in found.choice if not lever.is_free]
        is_quantized = any(lever.quantizes_denoiser for lever in paid)
        if is_quantized or not found.fits or math.isinf(found.seconds):
            return None
        if MUCH_FASTER * self._least_seconds(found.choice) > found.seconds:
            return None
        for lever in self.levers.quantizers:
            if other := self._first_to_fit([*paid, lever], kept=[lever]):
                other = self._leaving_room(self._fastest(other))
                if MUCH_FASTER * other.seconds <= found.seconds:
                    return other
        return None

    # Fitting.

    def _first_to_fit(self, costly: Sequence[Lever], kept: Collection[Lever] = ()) -> Fit | None:
        for pulled in self._attempts(costly):
            if not self._fitted(pulled.choice):
                continue
            choice = pulled.choice
            for lever in reversed(costly):  # More streamed blocks may make one of these needless.
                if lever not in kept and self._fitted(_without(choice, lever)):
                    choice = _without(choice, lever)
            return self._trimmed(choice, kept)
        return None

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

    def relaxed(self, found: Fit, levers: Sequence[Lever], spare: int = 0, slack: int = 0) -> Fit:
        """Drop or lower each of these levers, the costliest first.

        No phase may end further over a budget than it was, by more than `slack` bytes.
        """
        limits = {where: by + slack for where, by in found.excesses(spare).items()}

        def is_as_near(other: Fit) -> bool:
            return all(by <= limits.get(where, 0) for where, by in other.excesses(spare).items())

        for lever in reversed(levers):
            without = self._try(_without(found.choice, lever))
            if without and is_as_near(without) and not _is_worth_keeping(lever, found, without):
                found = without
            else:
                found = self._lowest(found, lever, is_as_near)
        return found

    def _lowest(self, found: Fit, lever: Lever, is_enough: Callable[[Fit], bool]) -> Fit:
        """`found` with this lever at the lowest step that is enough."""

        def at_step(step: int) -> Fit | None:
            other = self._try({**found.choice, lever: step})
            return other if other and is_enough(other) else None

        low, high = 0, found.choice[lever]
        last = self._last_steps.get(lever)
        for guess in (high - 1, 0) if last is None else (last, last - 1):
            if low <= guess < high:
                low, high = (low, guess) if at_step(guess) else (guess + 1, high)
        step = bisect.bisect(range(high), False, low, key=lambda n: bool(at_step(n)))
        self._last_steps[lever] = step
        return found if step == found.choice[lever] else at_step(step) or found

    # Speed.

    def _fastest(self, found: Fit) -> Fit:
        """Flip one switch or two, with the counts found anew, for as long as that is faster."""
        levers = [*self.levers.free, *self.levers.for_speed]
        # Speed alone is no reason to give the script a duty.
        levers = [lever for lever in levers if lever in found.choice or not lever.has_duty]
        if math.isinf(found.seconds) or not (found.choice or self.levers.for_speed):
            return found
        timed = [lever for lever in levers if self._bears_on_time(found, lever)]
        counts = [lever for lever in timed if lever.is_count]
        switches = [lever for lever in timed if not lever.is_count]
        others = [lever for lever in levers if lever not in (*timed, *self.levers.for_speed)]
        moves = [move for size in range(3) for move in itertools.combinations(switches, size)]
        ram = found.result["host_budget"] or max(RAM_FOR_SPEED, found.needs[1])
        last = None
        while found is not last:
            last = found
            for move in moves:
                other = self._if_faster(found, move, counts, others)
                if other and (other.result["host_budget"] or other.needs[1] <= ram):
                    found = other
        return found

    def _bears_on_time(self, found: Fit, lever: Lever) -> bool:
        """Those for speed are taken to, though they may need another lever beside them."""
        if lever in self.levers.for_speed:
            return True
        ends = [found.choice, _flipped(found.choice, [lever])]
        if lever.is_count:
            ends = [{**found.choice, lever: step} for step in (0, len(lever.steps) - 1)]
        one, other = (self._try(self._ordered(choice)) for choice in ends)
        return bool(one and other and one.cost != other.cost)

    def _if_faster(
        self, found: Fit, move: Sequence[Lever], counts: Sequence[Lever], others: Sequence[Lever]
    ) -> Fit | None:
        """`found` with these switches flipped, if that is faster. The `others` may help it fit."""
        to_beat = self._refined(found).seconds / FASTER
        flipped = self._ordered(_flipped(found.choice, move))
        as_it_is = self._try(flipped)
        if as_it_is is None:
            return None
        # If `train` is too large already, it has to stream more, which is no faster.
        if ("train", "device") in as_it_is.excesses() and as_it_is.seconds >= to_beat:
            return None
        choice = self._ordered({**flipped, **furthest(counts)})
        if self._least_seconds(choice) >= to_beat:
            return None
        switches = [lever for lever in choice if not lever.is_count]
        other = self._trimmed(choice, switches)
        if other is None or other.cost["disk_bytes"]:
            other = self._trimmed(self._ordered({**furthest(others), **choice}), switches) or other
        if other is None or self._refined(other).seconds >= to_beat:
            return None
        return self.relaxed(other, [lever for lever in switches if lever.is_free])

    def _least_seconds(self, choice: Choice) -> float:
        """What these switches would take with every count at its lowest, on a card of any size."""
        lowest = {lever: 0 for lever in choice if not lever.is_count or lever.saves == "device"}
        found = self._try({**lowest, **{n: step for n, step in choice.items() if not n.is_free}})
        return found.seconds if found else math.inf

    # Finishing.

    def _leaving_room(self, found: Fit) -> Fit:
        """Leave a desktop its share, if blocks are streamed anyway. The script gets no new duty."""
        tight = self._refined(found)
        if not any(lever.is_count and lever.saves == "device" for lever in found.choice):
            return tight
        paid = [lever for lever in found.choice if not lever.is_free]
        usable = [lever for lever in self.levers.free if not lever.has_duty]
        helping = [lever for lever in usable if not self._bears_on_time(found, lever)]
        for more in ([], helping):
            choice = self._ordered(furthest([*found.choice, *more]))
            if roomy := self._trimmed(choice, paid, DESKTOP):
                roomy = self._refined(roomy, DESKTOP)
                is_dear = roomy.seconds > self.slower_for_desktop * tight.seconds
                return tight if is_dear else roomy
        return tight

    def _refined(self, found: Fit, spare: int = 0) -> Fit:
        """Put each lever's finer one in its place, where a step then uploads less."""
        for lever, step in found.choice.items():
            if lever.finer is None:
                continue
            finer = lever.finer(step)
            swapped = {finer if each is lever else each: n for each, n in found.choice.items()}
            same = attrs.evolve(found, choice={**swapped, **furthest([finer])})
            lighter = self._lowest(same, finer, lambda fit: not fit.excesses(spare))
            found = min(found, lighter, key=lambda fit: fit.upload_bytes)
        return found

    def _with_welcome(self, found: Fit) -> Fit:
        """Free the RAM that training has no use for, if it is much and costs a step nothing."""
        for lever in self.levers.free:
            if lever in found.choice or not (lever.is_welcome and lever.is_welcome(found.result)):
                continue
            other = self._try({**found.choice, lever: 0})
            if other and other.fits and other.cost == found.cost:
                found = other if other.host_in_train + GIB <= found.host_in_train else found
        return found

    def _ordered(self, choice: Choice) -> Choice:
        """With the cheapest lever first."""
        free = [*self.levers.for_speed, *self.levers.free]
        return {**{lever: choice[lever] for lever in free if lever in choice}, **choice}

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


def _is_worth_keeping(lever: Lever, found: Fit, without: Fit) -> bool:
    """Whether `found` is better off with a lever that it does not need in order to fit."""
    if not (found.fits and lever.is_free) or lever.has_duty:
        return False
    saves_ram = lever.undoes_preset and found.needs[1] + GIB < without.needs[1]
    return saves_ram or FASTER * found.seconds < without.seconds


def _without(choice: Choice, lever: Lever) -> Choice:
    return {other: step for other, step in choice.items() if other is not lever}


def _flipped(choice: Choice, switches: Collection[Lever]) -> Choice:
    kept = {lever: step for lever, step in choice.items() if lever not in switches}
    return kept | {lever: 0 for lever in switches if lever not in choice}
