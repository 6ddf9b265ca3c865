"""Searching for the lines to change in another trainer's job, so that it fits.

Each attempt reads the job again with those lines changed. What is advised is therefore what
`placement plan` will see once the user has made the changes.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping

import attrs

from placement.errors import PlanError
from placement.estimate.catalog import Model
from placement.estimate.dry_run import Budgets
from placement.estimate.jobs import as_its_trainer
from placement.estimate.result import JobLine, JobResult, QuantizedChoice
from placement.jobs.job import Job
from placement.jobs.levers import Price, spell
from placement.log import logger
from placement.plan.plan import Plan, overridden_in_job, with_job
from placement.search.fit import Fit, cuts_traffic, with_desktop
from placement.units import MIB

Positions = Mapping[int, int]
"""The step of each lever that is pulled, by the lever's index."""
_NEGLIGIBLE = 100 * MIB


@attrs.frozen
class Advice:
    """Some levers pulled, and the job that results."""

    positions: Positions
    found: Fit

    @property
    def excesses(self) -> dict[tuple[str, str], int]:
        """How far each phase is over each budget that it exceeds."""
        phases = self.found.result["phases"].items()
        return {(name, o["budget"]): o["by"] for name, phase in phases for o in phase["over"]}


@attrs.define
class Adviser:
    """Tries one job's levers. It remembers each attempt, which is `None` if it was refused."""

    plan: Plan
    job: Job
    model: Model
    budgets: Budgets
    _tried: dict[object, Advice | None] = attrs.field(factory=dict, init=False)

    def advise(self) -> Advice | None:
        """What fits at the least price, or else what comes nearest. `None` if that is not known."""
        if not (start := self._try({}, self.budgets)) or start.found.fits:
            return start
        costly = [*self._priced(Price.RESULTS), *self._priced(Price.SAMPLES)]
        for count in range(len(costly) + 1):
            if advice := self._cheapest(costly[:count], may_drop=True):
                return advice
        return self._nearest()

    def describe(self, advice: Advice) -> JobResult:
        return JobResult(
            trainer=self.job.trainer.name,
            fits=advice.found.fits,
            needs=advice.found.needs.device or 0,
            host_needs=advice.found.needs.host or 0,
            upload_bytes=advice.found.upload_bytes,
            lines=self._lines(advice),
            quantised=self._quantized_choice(advice),
            overridden=overridden_in_job(self.plan),
        )

    def _quantized_choice(self, advice: Advice) -> QuantizedChoice | None:
        paid = [i for i in advice.positions if self.job.levers[i].price != Price.TIME]
        is_quantized = any(self.job.levers[index].quantizes_denoiser for index in paid)
        if is_quantized or not (advice.found.fits and advice.found.upload_bytes):
            return None
        for index, lever in enumerate(self.job.levers):
            if not lever.quantizes_denoiser:
                continue
            other = self._cheapest([*paid, index], may_drop=False)
            if other and cuts_traffic(advice.found, other.found):
                uploaded = other.found.upload_bytes
                return QuantizedChoice(lines=self._lines(other), upload_bytes=uploaded)
        return None

    def _lines(self, advice: Advice) -> list[JobLine]:
        lines: dict[str, JobLine] = {}
        for index, step in sorted(advice.positions.items()):
            lever = self.job.levers[index]
            for key, value in lever.steps[step].items():
                lines.pop(key, None)  # A setting is listed with the last lever that sets it.
                if self.job.settings.says(key, value):
                    continue
                at = self.job.settings.find(key)[1]
                lines[key] = JobLine(
                    key=key,
                    value=value,
                    text=spell(self.job.path, self.job.settings.as_written(key), value),
                    at=at.origins.get(at.path),
                    why=lever.what,
                    changes_results=lever.price == Price.RESULTS,
                )
        return list(lines.values())

    def _priced(self, price: Price) -> list[int]:
        return [index for index, lever in enumerate(self.job.levers) if lever.price == price]

    def _furthest(self, levers: list[int]) -> Positions:
        return {index: len(self.job.levers[index].steps) - 1 for index in levers}

    def _try(self, positions: Positions, budgets: Budgets) -> Advice | None:
        key = (frozenset(positions.items()), budgets)
        if key not in self._tried:
            steps = [self.job.levers[i].steps[step] for i, step in sorted(positions.items())]
            edits = {name: value for step in steps for name, value in step.items()}
            try:
                plan = with_job(self.plan, self.job.again(edits))
                found = Fit(plan, as_its_trainer(plan, self.model, budgets), ())
            except PlanError as error:  # The trainer, or an option of the command, rules it out.
                logger.debug("fit cannot try %s: %s", edits, error)
                self._tried[key] = None
            else:
                self._tried[key] = Advice(positions, found) if found.is_known else None
        return self._tried[key]

    def _fits(self, positions: Positions, budgets: Budgets) -> bool:
        advice = self._try(positions, budgets)
        return advice is not None and advice.found.fits

    def _accepted(self, levers: list[int], beside: Positions) -> Positions:
        """These levers at their furthest, less those that cannot go with the ones before them."""
        if self._try({**beside, **self._furthest(levers)}, self.budgets):
            return self._furthest(levers)
        accepted: dict[int, int] = {}
        for index, step in self._furthest(levers).items():
            if self._try({**beside, **accepted, index: step}, self.budgets):
                accepted[index] = step
        return accepted

    def _cheapest(self, costly: list[int], may_drop: bool) -> Advice | None:
        """With these costly levers, the fewest others that fit."""
        card = Budgets(self.budgets.device)
        paid = self._accepted(costly, {})
        free = list(self._accepted(self._priced(Price.TIME), paid).items())
        if card.device and not self._fits({**paid, **dict(free)}, card):
            return None
        for count in range(len(free) + 1):
            positions: Positions = {**paid, **dict(free[:count])}
            if card.device and not self._fits(positions, card):
                continue
            targets = [self.budgets]
            if any(len(self.job.levers[index].steps) > 1 for index in positions):
                targets.insert(0, with_desktop(self.budgets))
            for target in targets:
                needed = self._needed(positions, target, [] if may_drop else costly)
                if self._fits(needed, target):
                    return self._try(needed, self.budgets)
        return None

    def _needed(self, positions: Positions, target: Budgets, kept: list[int]) -> Positions:
        """Let go of each lever as far as the card allows, the costliest first."""
        card = Budgets(target.device) if target.device else target
        if not self._fits(positions, card):
            return positions
        for index in sorted(positions, key=self._expense, reverse=True):
            # A lever that the card can do without may be there for the sake of the RAM.
            need = target if self._fits(positions, target) else card
            if index not in kept:
                fits = functools.partial(self._fits, budgets=need)
                positions = self._lowered(positions, index, fits)
        return positions

    def _lowered(
        self, positions: Positions, index: int, is_enough: Callable[[Positions], bool]
    ) -> Positions:
        others = {other: step for other, step in positions.items() if other != index}
        if is_enough(others):
            return others
        lower = range(positions[index])
        step = bisect.bisect(lower, False, key=lambda n: is_enough({**others, index: n}))
        return {**others, index: step}

    def _expense(self, index: int) -> tuple[int, int]:
        return self.job.levers[index].price.value, index

    def _nearest(self) -> Advice | None:
        """The fewest levers that leave no phase further over a budget than all of them do."""
        positions = self._accepted(list(range(len(self.job.levers))), {})
        if not (best := self._try(positions, self.budgets)):
            return None
        least = best.excesses

        def is_as_near(fewer: Positions) -> bool:
            advice = self._try(fewer, self.budgets)
            return advice is not None and all(
                where in least and by <= least[where] + _NEGLIGIBLE
                for where, by in advice.excesses.items()
            )

        for index in sorted(positions, key=self._expense, reverse=True):
            positions = self._lowered(positions, index, is_as_near)
        return self._try(positions, self.budgets)
