"""When nothing fits: the largest resolution, number of frames and batch that would."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from placement.errors import PlanError
from placement.estimate import workloads
from placement.estimate.catalog import Model
from placement.estimate.workloads import FullWorkload
from placement.plan.config import PlanConfig

Workload = dict[str, Any]
"""Keys of a plan's `workload`."""

_GRID = 64
"""In pixels. Trainers make their buckets of such multiples, and any UNet halves them evenly."""


def largest_that_fit(
    plan: PlanConfig, model: Model, fits: Callable[[Workload], bool]
) -> list[Workload]:
    """Each is one change that is enough. If no size is by itself, it comes with a batch of one."""

    def is_enough(change: Workload) -> bool:
        try:
            return fits(change)
        except PlanError:  # The model cannot take that size.
            return False

    def largest(changes: Sequence[Workload]) -> list[Workload]:
        if not (changes and is_enough(changes[0])):
            return []
        first_over = bisect.bisect(changes, False, 1, key=lambda change: not is_enough(change))
        return [changes[first_over - 1]]

    workload = workloads.complete(plan, model)
    sizes = [list(_resolutions(workload, model)), list(_lengths(workload, model))]
    batches = [{"batch_size": count} for count in range(1, workload.batch_size)]
    found = [change for changes in (*sizes, batches) for change in largest(changes)]
    for changes in sizes if batches and not found else ():
        found += largest([{**change, "batch_size": 1} for change in changes])
    return found


def _resolutions(workload: FullWorkload, model: Model) -> Iterator[Workload]:
    """The smaller ones of about the same shape, the smallest first. Samples are no larger."""
    steps = workloads.size_steps(model)
    if not (steps and workload.resolution):
        return
    longer = max(workload.resolution)
    grid = max(steps[0], _GRID) if longer > 4 * _GRID else steps[0]
    sampled = workload.sample_resolution or workload.resolution
    for side in range(grid * (4 if longer > 4 * grid else 1), longer, grid):
        sides = [max(1, round(own * side / longer / grid)) * grid for own in workload.resolution]
        is_larger = sampled[0] * sampled[1] > sides[0] * sides[1]
        yield {"resolution": sides} | ({"sample_resolution": sides} if is_larger else {})


def _lengths(workload: FullWorkload, model: Model) -> Iterator[Workload]:
    _, step = workloads.size_steps(model) or (None, None)
    for frames in range(1, workload.frames, step) if step else ():
        yield {"frames": frames, "sample_frames": min(frames, workload.sample_frames)}
