"""Reducing a timeline of allocations to the few moments that can be its peak."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from placement.estimate.tracing.recorder import Lifetime

_GRID = {
    "b": (2, 4, 16),
    "h": (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256),
    "f": (1, 3, 9, 33),
    "t": (8, 77, 256, 1024),
    "r": (2, 16, 128, 512),
}
_TOLERANCE = 0.002


def total(lives: Iterable[Lifetime]) -> dict[str, int]:
    terms: Counter[str] = Counter()
    for life in lives:
        terms.update(dict(life.size))
    return dict(sorted((term, size) for term, size in terms.items() if size))


def peaks(lives: Sequence[Lifetime]) -> list[dict[str, int]]:
    """The live bytes at the moments that are highest somewhere on a grid of sizes."""
    monomials = sorted({term for life in lives for term, _ in life.size})
    column = {term: index for index, term in enumerate(monomials)}
    events = [(life.born, 1, life) for life in lives]
    events += [(life.died, -1, life) for life in lives]
    events.sort(key=lambda event: event[0])
    steps = np.zeros((len(events), len(monomials)), dtype=np.int64)
    for row, (_, sign, life) in enumerate(events):
        for term, size in life.size:
            steps[row, column[term]] = sign * size
    signs = np.array([event[1] for event in events])
    crests = np.unique(steps.cumsum(0)[:-1][signs[:-1] > signs[1:]], axis=0)
    used = sorted(set("".join(monomials)) & _GRID.keys())
    chosen: list[int] = []
    lines = crests.astype(float)
    for point in itertools.product(*(_GRID[variable] for variable in used)):
        sizes = dict(zip(used, point, strict=True))
        sizes["w"] = sizes.get("h", 1)
        heights = lines @ [math.prod(sizes[v] for v in term) for term in monomials]
        if not chosen or heights[chosen].max() < (1 - _TOLERANCE) * heights.max():
            chosen.append(int(heights.argmax()))
    return [
        {term: int(size) for term, size in zip(monomials, crests[index], strict=True) if size}
        for index in sorted(chosen)
    ]
