"""The wording on what a step moves, and on how long it takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from placement.estimate.result import Result
from placement.units import format_size

_BOUNDS = {
    "compute": "the card's own speed",
    "launches": "the CPU, which cannot launch the card's kernels any faster",
    "link": "the copies between RAM and the card",
    "disk": "the disk",
    "cpu": "the optimizer's step on the CPU",
    "cache": "the copies of shared weights from the system's cache",
    "network": "the communication between the cards",
}
_UNITS = (("hours", 1), ("minutes", 60), ("seconds", 3600))
_RANGE: Final = ("low", "expected", "high")


def time(result: Result) -> list[str]:
    """A step's seconds, and the run's hours if its steps are known."""
    cost, card = result["phases"]["train"]["cost"], result["card"]
    if card is None:
        return []
    if not (seconds := cost["seconds"]):
        return [f"The time of a step on the {card['name']} is not known for these settings."]
    low, expected, high = seconds["low"], seconds["expected"], seconds["high"]
    batches = result["workload"]["gradient_accumulation"]
    step = f"a step of {batches} batches" if batches > 1 else "a step"
    lines = [
        f"On the {card['name']}, {step} should take about {number(expected)} s ({number(low)} to "
        f"{number(high)}). It is bound by {_BOUNDS[str(cost['bound_by'])]}."
    ]
    if hours := cost["hours"]:
        unit, count = next(
            (pair for pair in _UNITS if hours["expected"] * pair[1] >= 1), _UNITS[-1]
        )
        least, likely, most = (number(count * hours[key]) for key in _RANGE)
        lines.append(
            f"The run's {result['workload']['steps']:,} steps take about {likely} {unit} ({least} "
            f"to {most}), without loading, caching and samples."
        )
    ranks = result["workload"]["processes"]
    if result["parallel"]:
        samples = ranks * batches * result["workload"]["batch_size"]
        lines.append(f"In that step, the {ranks} ranks train on {samples} samples between them.")
    elif ranks > 1:
        lines.append("That is one process, without the time that it waits for the others.")
    return lines


def traffic(result: Result) -> list[str]:
    cost, card = result["phases"]["train"]["cost"], result["card"]
    lines = []
    if cost["upload_bytes"]:
        line = f"A step uploads {format_size(cost['upload_bytes'])}"
        if cost["download_bytes"]:
            line += f" and downloads {format_size(cost['download_bytes'])}"
        if card:
            line += f", over a link that is taken to carry {per_second(card['link_speed'])}"
        lines.append(f"{line}.")
    if cost["disk_bytes"]:
        line = f"A step reads up to {format_size(cost['disk_bytes'])} from the disk"
        if card:
            line += f", which is taken to give {per_second(card['disk_speed'])}"
        lines.append(f"{line}. RAM that is free caches some of it.")
    if sent := cost["communication_bytes"]:
        line = f"In a step, each rank sends {format_size(sent)} to the others"
        if card:
            line += f", at an assumed {per_second(card['peer_speed'])} between cards"
            if result["workload"]["processes"] > result["workload"]["processes_per_machine"]:
                line += f" and {per_second(card['network_speed'])} between machines"
        lines.append(f"{line}.")
    return lines


def smaller_sizes(changes: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """`changes` has the keys of each workload that would fit."""
    if changes:
        yield "The largest sizes that would fit, each with the rest as it is:"
    else:
        yield "A smaller resolution, clip or batch would not be enough."
    for change in changes:
        parts = []
        if "resolution" in change:
            height, width = change["resolution"]
            samples = ", for samples too" if "sample_resolution" in change else ""
            parts.append(f"a resolution of {width}x{height}{samples}")
        if "frames" in change:
            parts.append(f"{change['frames']} frame{'s' * (change['frames'] > 1)}, for samples too")
        if "batch_size" in change:
            parts.append(f"a batch of {change['batch_size']}")
        yield f"- {', with '.join(parts)}"


def number(value: float) -> str:
    """Two digits, since a model of time has no more."""
    return f"{value:,.0f}" if value >= 10 else f"{value:#.2g}".rstrip(".")


def per_second(speed: float) -> str:
    return f"{speed / 1e9:.3g} GB/s"
