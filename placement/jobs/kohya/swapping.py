"""`blocks_to_swap`: which blocks kohya's trainers keep in RAM, and how."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import attrs

from placement.estimate.habits import Swapping, Travel
from placement.jobs.job import Job
from placement.jobs.kohya.common import refuse
from placement.jobs.settings import Edits
from placement.search.levers import Price

KEY = "blocks_to_swap"
_DOUBLE, _SINGLE = "transformer_blocks", "single_transformer_blocks"

Counts = Mapping[str, int]
"""How many blocks of each list are in RAM, by the list's name in diffusers."""


@attrs.frozen
class Swap:
    """What `blocks_to_swap` means for one model."""

    most: int
    """The highest number that runs. Two blocks of each list must be on the card."""
    counts: Callable[[int], Counts]


def one_list(name: str, blocks: int) -> Swap:
    return Swap(blocks - 2, lambda number: {name: number})


def flux_1(most: int, further_singles: int = 0) -> Swap:
    """Half of the number go to double blocks. Each of the rest stands for two single blocks."""

    def counts(number: int) -> Counts:
        doubles = number // 2
        return {_DOUBLE: doubles, _SINGLE: 2 * (number - doubles) + further_singles}

    return Swap(most, counts)


def flux_2(most: int, double_blocks: int, single_blocks: int) -> Swap:
    """The number is shared out in the model's own ratio."""

    def counts(number: int) -> Counts:
        ratio = single_blocks / double_blocks
        doubles = round(number / (1 + ratio / 2))
        singles = round(doubles * ratio)
        excess = max(doubles - (double_blocks - 2), 0)
        # Two single blocks go for each double one too many.
        return {_DOUBLE: doubles - excess, _SINGLE: max(singles + 2 * excess, 1)}

    return Swap(most, counts)


@attrs.frozen(kw_only=True)
class Copying:
    """How the blocks travel. By default, one that comes takes the memory of one that leaves."""

    ring: int = 0
    """The buffers on the card for each list, if the blocks only ever go up."""
    is_pinned: bool = True
    """If not, each list has two pinned buffers through which its blocks pass."""


def read(job: Job, number: int, swap: Swap | None, names: Sequence[str], copying: Copying) -> None:
    """Keep blocks of these denoisers in RAM. `swap` is `None` if its counting is not known."""
    if not number:
        return
    if swap is None or not job.facts.blocks:
        job.unaccounted.append(f"{KEY} (how it counts this model's blocks is not known)")
        return
    # A ring has room for the next block, so one more can be away.
    if number > swap.most + bool(copying.ring):
        raise refuse(job, KEY, f"takes a {KEY} of at most {swap.most} for this model, not {number}")
    learns = not job.data["flags"]["train_lora"]
    if learns and "optimizer" not in job.data.get("phases", {}).get("train", {}):
        job.unaccounted.append(f"{KEY} (a fine-tune's is counted only with a fused step)")
        return
    if learns and job.data["workload"]["optimizer"] != "adafactor":
        job.cannot_size(
            "the optimizer's state for swapped blocks stays on the card, and only Adafactor's is "
            "small enough to leave out"
        )
    ways = {}
    for name in names:
        ways[name] = _swapping(job.facts.block_lists[name], swap.counts(number), copying)
    job.adopt(empties_autocast_cache=False)
    job.swap(KEY, ways, with_learners=learns)


def _swapping(lists: Mapping[str, Sequence[int]], counts: Counts, copying: Copying) -> Swapping:
    blocks: list[int] = []
    buffers: list[int] = []
    staged: list[int] = []
    for name, count in counts.items():
        away = lists.get(name, ())[::-1][:count]
        blocks += away
        buffers += away[: copying.ring]
        if not copying.is_pinned:
            staged += 2 * list(away[:1])
    return Swapping(
        travel=Travel.RING if copying.ring else Travel.EXCHANGE,
        is_pageable=not copying.is_pinned,
        blocks=tuple(sorted(blocks)),
        buffers=tuple(buffers),
        leaves_scales=True,
        pinned_from="train" if copying.is_pinned else None,
        pinned_buffers=tuple(staged),
    )


def edits_for(number: int) -> Edits:
    """Without checkpointing, backward would read the memory that a swapped weight once had."""
    return {KEY: number, "gradient_checkpointing": True}


def offer(
    job: Job,
    number: int,
    swap: Swap | None,
    beside: Edits,
    what: str = "Keep part of the model in RAM",
    price: Price = Price.TIME,
) -> None:
    numbers = range(number + 1, swap.most + 1) if swap else ()
    job.offer(what, *({**edits_for(more), **beside} for more in numbers), price=price)
