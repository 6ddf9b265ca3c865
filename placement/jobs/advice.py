"""The lines to change in another trainer's job, so that it fits.

Each attempt reads the job again with those lines changed. What is advised is therefore what
`placement plan` will see once the user has made the changes.
"""

from __future__ import annotations

import attrs

from placement.estimate.dry_run import Budgets
from placement.estimate.result import LEAST_ALLOWANCE, JobLine, JobResult, QuantizedChoice
from placement.jobs.caching import CachingFlag
from placement.jobs.forms.job_file import JobFile
from placement.jobs.job import Job
from placement.jobs.question import PROCESSES, Question
from placement.jobs.settings import Edits
from placement.plan import sources
from placement.search import plans, sizes
from placement.search.fit import Fit
from placement.search.levers import Change, Choice, Lever, Levers, Price
from placement.search.search import Search
from placement.units import MIB

_NEGLIGIBLE = 100 * MIB
"""Where nothing fits, a line that saves less than this is not worth advising."""


@attrs.frozen
class Advice:
    """The answer to a job."""

    job: JobResult
    advised: Fit
    """The job with the lines set, as its own trainer runs it."""
    edits: Edits
    """What those lines change of the trainer's settings."""
    caching_flags: list[CachingFlag]


def advise(question: Question, job: JobFile, budgets: Budgets) -> Advice:
    """The fastest of what fits at the least price, or else what comes nearest.

    There is no line for a job that fits as it is, or whose memory is not known.
    """
    search = _search(question, job, budgets)
    advised, other, smaller = search.evaluate({}), None, []
    if advised.is_known:
        advised = search.best()
        if not advised.fits:
            advised = search.relaxed(advised, list(advised.choice), slack=_NEGLIGIBLE)
            smaller = _largest_sizes(question, job, budgets)
        other = search.quantized(advised)
    edits = _edits(job, advised.choice)
    offered = job.again(edits).caching_flags
    flags = [flag for flag in offered if flag.advice in advised.result["notes"]]
    described = _describe(question, job, advised, other, flags, smaller)
    return Advice(described, advised, edits, flags)


def _search(question: Question, job: JobFile, budgets: Budgets) -> Search:
    def evaluate(choice: Choice) -> Fit:
        edited = question.edited(job.again(_edits(job, choice)))
        return Fit(edited.plan, edited.dry_run(budgets), choice)

    return Search(_levers(job), evaluate, _distance)


def _largest_sizes(question: Question, job: JobFile, budgets: Budgets) -> list[sizes.Workload]:
    model = attrs.evolve(question.model, reuses_tiled_traces=True)

    def fits(workload: sizes.Workload) -> bool:
        overrides: list[sources.Layer] = [*question.overrides, ({"workload": workload}, {})]
        smaller = attrs.evolve(question, model=model, overrides=overrides)
        return _search(smaller, job, budgets).can_fit()

    return sizes.largest_that_fit(question.plan, model, fits)


def fitted_preset(question: Question, answer: Advice, budgets: Budgets) -> Fit | None:
    """A plan for doing the same with a Placer, if one fits."""
    job = question.job
    if not (job and answer.advised.is_known):
        return None

    def best(edits: Edits) -> Fit:
        asked = question.for_placer(job.again(edits))
        return plans.search_for(asked.plan, asked.model, budgets).best()

    preset = best({})
    if not preset.fits and answer.advised.fits and answer.edits:  # They may do what it cannot.
        preset = best(answer.edits)
    return preset if preset.fits else None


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


def _edits(job: Job, choice: Choice) -> Edits:
    edits: dict[str, object] = {}
    for _, change in _in_order(job, choice):
        edits |= change.data
    return {key: value for key, value in edits.items() if not job.settings.says(key, value)}


def _describe(
    question: Question,
    job: JobFile,
    advised: Fit,
    other: Fit | None,
    flags: list[CachingFlag],
    smaller: list[sizes.Workload],
) -> JobResult:
    quantized = None
    if other:
        quantized = QuantizedChoice(
            lines=_lines(job, other),
            upload_bytes=other.upload_bytes,
            speedup=advised.seconds / other.seconds,
        )
    paths = [path for data, _ in question.overrides for path in sources.key_paths(data)]
    harmless = ("model", "roles", "description", "parallel")  # They change nothing of a job.
    overridden = [".".join(p) for p in paths if p[0] not in harmless and p != PROCESSES]
    device, host = advised.needs if advised.is_known else (None, None)
    if host is not None:  # A tiny budget has half of itself as its allowance.
        host = max(host, host // 2 + LEAST_ALLOWANCE)
    return JobResult(
        trainer=job.trainer.name,
        fits=advised.fits if advised.is_known else None,
        needs=device,
        host_needs=host,
        upload_bytes=advised.upload_bytes if advised.is_known else None,
        lines=_lines(job, advised),
        caching_flags=[flag.advice for flag in flags],
        quantised=quantized,
        smaller=smaller,
        overridden=list(dict.fromkeys(overridden)),
    )


def _lines(job: JobFile, found: Fit) -> list[JobLine]:
    edits = _edits(job, found.choice)
    lines: dict[str, list[JobLine]] = {}
    for lever, change in _in_order(job, found.choice):
        for key in filter(edits.__contains__, change.data):
            lines.pop(key, None)  # A setting is listed with the last lever that sets it.
            lines[key] = [
                JobLine(
                    key=line.key,
                    value=line.value,
                    text=line.text,
                    at=line.at,
                    why=change.what,
                    changes_results=lever.price == Price.RESULTS,
                )
                for line in job.form.lines(job.settings, key, edits)
            ]
    return [line for group in lines.values() for line in group]
