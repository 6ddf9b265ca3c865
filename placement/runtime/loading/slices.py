"""Weights that are cut from a checkpoint's tensors, as a query is from fused attention.

A slice is known by where its bytes lie. So reading it reads no more than itself, and one of a
packed tensor stays packed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from placement.runtime.libraries.quantizers import unpacking
from placement.runtime.libraries.single_file.views import View
from placement.runtime.loading.entries import Entry, Extent, Packed, extents_within

_SHORTEST_RUN = 32
"""In values. A transpose has runs of one, and is quicker read whole."""


class _Run(NamedTuple):
    """Values that follow each other in a stored tensor."""

    entry: Entry
    first: int
    length: int

    def counted_in(self, entry: Entry, values: int, units: int = 1) -> _Run | None:
        """The same in an entry that has so many `units` for so many `values`, if it ends on one."""
        if self.first % values or self.length % values:
            return None
        return _Run(entry, self.first // values * units, self.length // values * units)


def joined(shape: tuple[int, ...], parts: Sequence[tuple[Entry, View]]) -> Entry:
    """The weight that these views make, flattened and end to end."""
    first = parts[0][0]
    runs: list[_Run] = []
    for entry, view in parts:
        own = _runs_of(entry, view)
        if own is None or (entry.dtype, entry.stored_as) != (first.dtype, first.stored_as):
            return Entry(first.source, shape, first.dtype, functools.partial(_read, shape, parts))
        runs += own
    if first.shape == shape and runs == [_Run(first, 0, math.prod(shape))]:
        return first
    if first.packed and (packed := _packed(shape, first.packed, runs)):
        return Entry.of_packed(shape, *packed)
    return _of_runs(shape, runs)


def _runs_of(entry: Entry, view: View) -> list[_Run] | None:
    """`None` if they are too short to be worth it."""
    outer = [(size, step) for size, step in zip(view.shape, view.stride, strict=True) if size != 1]
    length = 1
    while outer and outer[-1][1] == length:
        length *= outer.pop()[0]
    if outer and length < _SHORTEST_RUN:
        return None
    firsts = [view.offset]
    for size, step in outer:
        firsts = [first + index * step for first in firsts for index in range(size)]
    return [_Run(entry, first, length) for first in firsts]


def _of_runs(shape: tuple[int, ...], runs: Sequence[_Run]) -> Entry:
    source, dtype = runs[0].entry.source, runs[0].entry.dtype
    extents: list[Extent] = []
    for entry, first, length in runs:
        if entry.extents is None:
            parts = [(run.entry, View("", run.first, (run.length,), (1,))) for run in runs]
            return Entry(source, shape, dtype, functools.partial(_read, shape, parts))
        extents += extents_within(entry.extents, first * dtype.itemsize, length * dtype.itemsize)
    return Entry.in_file(source, shape, dtype, tuple(extents))


def _packed(shape: tuple[int, ...], packed: Packed, runs: Sequence[_Run]) -> Packed | None:
    """`None` unless the runs are whole blocks of one tensor, and whole rows if each has a scale."""
    whole = runs[0].entry
    if any(run.entry is not whole for run in runs):
        return None
    block = unpacking.block_of(packed.packing)
    in_qdata = [run.counted_in(packed.qdata, *block) for run in runs]
    if None in in_qdata:
        return None
    scale = packed.scale
    if scale is not None and scale.shape != (1,):
        row = math.prod(whole.shape[1:])
        in_scale = [run.counted_in(scale, row) for run in runs]
        if None in in_scale or math.prod(shape[1:]) != row:
            return None
        scale = _of_runs(shape[:1], list(filter(None, in_scale)))
    qdata = _of_runs(unpacking.byte_shape(packed.packing, shape), list(filter(None, in_qdata)))
    return Packed(packed.packing, qdata, scale)


def _read(shape: tuple[int, ...], parts: Sequence[tuple[Entry, View]]) -> torch.Tensor:
    wholes = {entry: entry.read().contiguous() for entry in {entry for entry, _ in parts}}
    pieces = []
    for entry, view in parts:
        offset = int(wholes[entry].storage_offset()) + view.offset
        pieces.append(wholes[entry].as_strided(view.shape, view.stride, offset).reshape(-1))
    return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).view(shape)
