"""The lines to change in another trainer's job, so that it fits.

Each attempt reads the job again with those lines changed. What is advised is therefore what
`placement plan` will see once the user has made the changes.
"""

from __future__ import annotations

import json
from pathlib import Path

import attrs

from placement.estimate.dry_run import Budgets
from placement.estimate.result import JobLine, JobResult, QuantizedChoice
from placement.formats.files import is_toml
from placement.jobs.job import Job
from placement.jobs.question import Question
from placement.plan import sources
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


def advise(question: Question, job: Job, budgets: Budgets) -> Advice | None:
    """What fits at the least price, or else what comes nearest. `None` if that is not known."""

    def evaluate(choice: Choice) -> Fit:
        edits: dict[str, object] = {}
        for _, change in _in_order(job, choice):
            edits |= change.data
        edited = question.edited(job.again(edits))
        return Fit(edited.plan, edited.dry_run(budgets), choice)

    if not evaluate({}).is_known:
        return None
    search = Search(_levers(job), evaluate, _distance)
    advised = search.best()
    if not advised.fits:
        advised = search.relaxed(advised, list(advised.choice), slack=_NEGLIGIBLE)
    answer = _describe(question, job, advised, search.quantized(advised))
    preset = plans.search_for(question.plan, question.model, budgets).best()
    if not preset.fits and advised.fits and answer["lines"]:  # They may do what a Placer cannot.
        preset = plans.search_for(advised.plan, question.model, budgets).best()
    return Advice(answer, advised, preset)


def _distance(found: Fit) -> tuple[bool, int, int]:
    """Keep to one budget if any attempt does, and to the card before the RAM."""
    device, host = found.excess("device"), found.excess("host")
    return bool(device and host), device, host


def _levers(job: Job) -> Levers:
    offered = sorted(job.levers, key=lambda lever: lever.price.value)
    costly = [lever for lever in offered if not lever.is_free]
    return Levers(
        free=[lever for lever in offered if lever.is_free],
        costly=[costly[:count] for count in range(len(costly) + 1)],
        quantizers=[lever for lever in offered if lever.quantizes_denoiser],
    )


def _in_order(job: Job, choice: Choice) -> list[tuple[Lever, Change]]:
    """As the reader offered them. Where two set the same key, the later one wins."""
    return [(lever, lever.steps[choice[lever]]) for lever in job.levers if lever in choice]


def _describe(question: Question, job: Job, advised: Fit, other: Fit | None) -> JobResult:
    quantized = None
    if other:
        quantized = QuantizedChoice(lines=_lines(job, other), upload_bytes=other.upload_bytes)
    paths = [path for data, _ in question.overrides for path in sources.key_paths(data)]
    harmless = ("model", "roles", "description")  # Naming its model changes nothing of a job.
    device, host = advised.needs
    return JobResult(
        trainer=job.trainer.name,
        fits=advised.fits,
        needs=device,
        host_needs=host,
        upload_bytes=advised.upload_bytes,
        lines=_lines(job, advised),
        quantised=quantized,
        overridden=list(dict.fromkeys(".".join(p) for p in paths if p[0] not in harmless)),
    )


def _lines(job: Job, found: Fit) -> list[JobLine]:
    lines: dict[str, JobLine] = {}
    for lever, change in _in_order(job, found.choice):
        for key, value in change.data.items():
            lines.pop(key, None)  # A setting is listed with the last lever that sets it.
            if job.settings.says(key, value):
                continue
            at = job.settings.find(key)[1]
            lines[key] = JobLine(
                key=key,
                value=value,
                text=_spell(job.path, job.settings.as_written(key), value),
                at=at.origins.get(at.path),
                why=change.what,
                changes_results=lever.price == Price.RESULTS,
            )
    return list(lines.values())


def _spell(file: Path, key: str, value: object) -> str:
    """A setting as this file's format has it. The dots in a key stand for its sections."""
    if is_toml(file):
        return f"{key} = {json.dumps(value)}"
    if file.suffix.lower() == ".json" and "." not in key:
        key = json.dumps(key)
    return f"{key}: {json.dumps(value)}"
