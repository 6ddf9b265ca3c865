"""Reducing a timeline of allocations to the few moments that can be its peak."""

import functools
import itertools
import math
from collections import Counter

import numpy as np

_GRID = {
    "b": (2, 4, 16),
    "h": (1, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 128, 256),
    "f": (1, 2, 3, 9, 33),
    "t": (8, 77, 128, 256, 512, 1024),
    "r": (2, 16, 128, 512),
    "a": (1, 300),
}
_TOLERANCE = 0.002


def total(lifetimes, symbols):
    terms = Counter()
    for lifetime in lifetimes:
        terms.update(dict(symbols.size(lifetime.shape, lifetime.itemsize)))
    return dict(sorted((term, size) for term, size in terms.items() if size))


def peaks(lifetimes, symbols):
    """The live bytes at the moments that are highest somewhere on a grid of sizes."""
    events = []
    for lifetime in lifetimes:
        terms = symbols.size(lifetime.shape, lifetime.itemsize)
        events += [(lifetime.born, 1, terms), (lifetime.died, -1, terms)]
    events.sort(key=lambda event: event[0])
    monomials = sorted({term for _, _, terms in events for term, _ in terms})
    column = {term: index for index, term in enumerate(monomials)}
    steps = np.zeros((len(events), len(monomials)), dtype=float)
    for row, (_, sign, terms) in enumerate(events):
        for term, size in terms:
            steps[row, column[term]] = sign * size
    # A peak is a birth that a death follows.
    signs = np.array([sign for _, sign, _ in events])
    crests = np.unique(steps.cumsum(0)[:-1][signs[:-1] > signs[1:]], axis=0)
    heights = _on_the_grid(tuple(monomials)) @ crests.T
    is_near_top = heights >= (1 - _TOLERANCE) * heights.max(axis=1, keepdims=True)
    chosen = []
    while len(is_near_top):  # Take the moment that serves most of the points that are left.
        chosen.append(int(is_near_top.sum(axis=0).argmax()))
        is_near_top = is_near_top[~is_near_top[:, chosen[-1]]]
    return [
        {term: float(size) for term, size in zip(monomials, crests[index], strict=True) if size}
        for index in sorted(chosen)
    ]


@functools.cache
def _on_the_grid(monomials):
    """The value of each of them, at each point."""
    used, rows = sorted(set("".join(monomials)) & _GRID.keys()), []
    for point in itertools.product(*(_GRID[variable] for variable in used)):
        sizes = dict(zip(used, point, strict=True))
        sizes["w"] = sizes.get("h", 1)
        rows.append([math.prod(sizes[v] for v in term) for term in monomials])
    return np.array(rows, dtype=float)
