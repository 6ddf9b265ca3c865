"""The lines to change in another trainer's job, so that it fits.

Each attempt reads the job again with those lines changed. What is advised is therefore what
`placement plan` will see once the user has made the changes.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

import attrs

from placement.estimate.catalog import Model
from placement.estimate.dry_run import Budgets, estimate
from placement.estimate.result import JobLine, JobResult, QuantizedChoice
from placement.formats.files import is_toml
from placement.jobs.job import Job
from placement.plan import sources
from placement.plan.config import PlanConfig
from placement.search import plans
from placement.search.levers import Change, Choice, Lever, Levers, Price
from placement.search.search import Fit, Search
from placement.units import MIB

_NEGLIGIBLE = 100 * MIB
"""Where nothing fits, a line that saves less than this is not worth advising."""


@attrs.frozen
class Advice:
    """The answer to a job."""

    job: JobResult
    advised: Fit
    """The job with the lines set, as its own trainer runs it."""
    preset: Fit
    """A plan for doing the same with a Placer."""


@attrs.frozen
class Adviser:
    """Tries the levers of one job, over which the command has laid these `overrides`."""

    job: Job
    overrides: Sequence[sources.Layer]
    model: Model
    budgets: Budgets

    def advise(self) -> Advice | None:
        """What fits at the least price, or else what comes nearest. `None` if that is not known."""
        start = self._evaluate({})
        if not start.is_known:
            return None
        search = Search(self._levers(), self._evaluate)
        advised = search.best()
        other = search.quantized(advised) if advised else None
        if advised is None:
            nearest = search.nearest(lambda found: found.total_excess)
            advised = search.relaxed(nearest, list(nearest.choice), slack=_NEGLIGIBLE)
        answer = self._describe(advised, other)
        preset = plans.fit(start.plan, self.model, self.budgets).found
        if not preset.fits and advised.fits and answer["lines"]:  # They may do what no Placer can.
            preset = plans.fit(advised.plan, self.model, self.budgets).found
        return Advice(answer, advised, preset)

    def _levers(self) -> Levers:
        offered = sorted(self.job.levers, key=lambda lever: lever.price.value)
        costly = [lever for lever in offered if lever.price != Price.TIME]
        return Levers(
            free=[lever for lever in offered if lever.price == Price.TIME],
            costly=[costly[:count] for count in range(len(costly) + 1)],
            quantizers=[lever for lever in offered if lever.quantizes_denoiser],
        )

    def _in_order(self, choice: Choice) -> list[tuple[Lever, Change]]:
        """As the reader offered them. Where two set the same key, the later one wins."""
        return [(each, each.steps[choice[each]]) for each in self.job.levers if each in choice]

    def _evaluate(self, choice: Choice) -> Fit:
        edits: dict[str, object] = {}
        for _, change in self._in_order(choice):
            edits |= change.data
        job = self.job.again(edits)
        plan = PlanConfig.of(sources.layered(job.document(), self.overrides))
        return Fit(plan, estimate(plan, self.model, self.budgets, habits=job.habits), choice)

    def _describe(self, advised: Fit, other: Fit | None) -> JobResult:
        quantized = None
        if other:
            quantized = QuantizedChoice(lines=self._lines(other), upload_bytes=other.upload_bytes)
        device, host = advised.needs
        return JobResult(
            trainer=self.job.trainer.name,
            fits=advised.fits,
            needs=device,
            host_needs=host,
            upload_bytes=advised.upload_bytes,
            lines=self._lines(advised),
            quantised=quantized,
            overridden=self._overridden(),
        )

    def _lines(self, found: Fit) -> list[JobLine]:
        lines: dict[str, JobLine] = {}
        settings = self.job.settings
        for lever, change in self._in_order(found.choice):
            for key, value in change.data.items():
                lines.pop(key, None)  # A setting is listed with the last lever that sets it.
                if settings.says(key, value):
                    continue
                at = settings.find(key)[1]
                lines[key] = JobLine(
                    key=key,
                    value=value,
                    text=_spell(self.job.path, settings.as_written(key), value),
                    at=at.origins.get(at.path),
                    why=change.what,
                    changes_results=lever.price == Price.RESULTS,
                )
        return list(lines.values())

    def _overridden(self) -> list[str]:
        """The dotted keys that were laid over the job. Naming its model changes nothing of it."""
        paths = [path for data, _ in self.overrides for path in sources.key_paths(data)]
        harmless = ("model", "roles", "description")
        return list(dict.fromkeys(".".join(path) for path in paths if path[0] not in harmless))


def _spell(file: Path, key: str, value: object) -> str:
    """A setting as this file's format has it. The dots in a key stand for its sections."""
    if is_toml(file):
        return f"{key} = {json.dumps(value)}"
    if file.suffix.lower() == ".json" and "." not in key:
        key = json.dumps(key)
    return f"{key}: {json.dumps(value)}"
