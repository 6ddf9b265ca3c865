"""What `fit` says about another trainer's job, and about the choice of quantising."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence

from placement.estimate.result import JobLine, JobResult, Result
from placement.report import speed, words
from placement.search.fit import Fit
from placement.units import format_size

VERBATIM = "    "
"""A line that starts with this is to be copied, and is never wrapped."""


def for_job(job: JobResult, result: Result, what_to_set: str) -> Iterator[str]:
    """`result` is the dry run of the job with its lines set. Its form tells `what_to_set`."""
    trainer, budgets = job["trainer"], words.budgets(result)
    if job["fits"] is None:
        yield f"Whether this {trainer} job fits {budgets} is not known."
        yield from words.why_not_sized(result) or ["The notes below say what is missing."]
        yield from words.verdict(result)[1:]
        return
    needs = (
        f"needs {format_size(job['needs'])} on the device (the graphics card) and "
        f"{format_size(job['host_needs'])} on the host (RAM), allowances included."
    )
    if job["fits"] and not job["lines"]:
        yield f"This {trainer} job fits {budgets} as it is. It {needs}"
    elif job["fits"]:
        yield f"This {trainer} job fits {budgets} once you set {what_to_set}:"
        yield from _lines(job["lines"])
        yield f"It then {needs}"
    else:
        yield f"The settings that {trainer} has for saving memory are not enough for {budgets}."
        if job["lines"]:
            yield f"It comes nearest once you set {what_to_set}:"
            yield from _lines(job["lines"])
        yield f"The job then {needs}" if job["lines"] else f"The job {needs}"
        yield from words.verdict(result)[1:]
        yield from speed.smaller_sizes(job["smaller"])
    if job["fits"]:
        yield from speed.time(result)
    yield from job["caching_flags"]
    if keys := ", ".join(job["overridden"]):
        yield f"That holds only if you also change the job as you have changed {keys} here."
    if other := job["quantised"]:
        how = "set these instead:" if job["lines"] else f"set {what_to_set}:"
        yield ""
        yield _other_choice(how, other["speedup"])
        yield from (f"{VERBATIM}{line['text']}" for line in other["lines"])


def details(answer: Sequence[str], result: Result) -> list[str]:
    """What follows the answer, without what that has said."""
    return [*words.streaming(result), *(note for note in result["notes"] if note not in answer)]


def _lines(lines: Sequence[JobLine]) -> Iterator[str]:
    for why, group in itertools.groupby(lines, key=lambda line: line["why"]):
        same = list(group)
        price = ", which changes the results a little" if same[0]["changes_results"] else ""
        places = dict.fromkeys(os.path.basename(line["at"]) for line in same if line["at"])
        yield ""
        yield f"{why}{price}" + (f" (now at {', '.join(places)}):" if places else ":")
        yield from (f"{VERBATIM}{line['text']}" for line in same)
    yield ""
    if any("." in line["key"] for line in lines):
        yield "In a name with dots, each part is a section that holds the next."


def quantized_preset(found: Fit, other: Fit) -> str:
    """The options that lead from the plan that was found to one with a quantised denoiser."""
    denoiser = other.plan.roles.addressed("unet", other.result["phases"]["train"]["components"])[0]
    options = f"--set workload.quantize.unet={other.plan.quantization(denoiser)}"
    if found.plan.workload.apply:
        options += " --set workload.apply=true"
    return _other_choice(f"add `{options}`.", found.seconds / other.seconds)


def _other_choice(how: str, speedup: float) -> str:
    """`how` is what to do to get from the plan that was chosen to the faster one."""
    return (
        "Another choice quantises the model, which changes the results a little. A step is then "
        f"about {speed.number(speedup)} times as fast. For that, {how}"
    )


def as_for_no_card(result: Result) -> None:
    """Take the time out of a result for a card that was only assumed, and say which that was."""
    cost, card = result["phases"]["train"]["cost"], result["card"]
    if card and cost["seconds"]:
        result["notes"].append(
            f"No card was named, so speeds are those of the {card['name']}, where a step would "
            f"take about {speed.number(cost['seconds']['expected'])} s. Give yours with --card."
        )
    cost["seconds"] = cost["hours"] = cost["bound_by"] = result["card"] = None
    result.pop("timeline", None)
