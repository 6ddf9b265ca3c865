"""What a checkpoint holds, from its headers alone. This is for estimates, which need no key names.

Makers and libraries name the same weights differently, and one fuses what another splits into
query, key and value. But a weight is only ever split between its rows. So a model is known by how
many values it has in rows of each length: its *signature*.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from placement.checkpoints import packings, weight_names
from placement.checkpoints.headers import StoredTensor

Signature = Counter[int]
"""The number of values, by the length of the rows that they lie in."""

MOST = 0.8
"""The share of a component that a file must have. An encoder's may lack its head or its tower."""
_DEEPEST_PREFIX = 5


def row_length(shape: tuple[int, ...]) -> int:
    return math.prod(shape[1:])


def signature_of(shapes: Iterable[tuple[int, ...]]) -> Signature:
    found: Signature = Counter()
    for shape in shapes:
        found[row_length(shape)] += math.prod(shape)
    return found


def distance(one: Signature, other: Signature) -> int:
    """The values that either has and the other lacks."""
    return ((one - other) + (other - one)).total()


def read_weights(checkpoint: Path) -> dict[str, StoredTensor] | None:
    """Its weights in the order of their names, each with the bytes of its scale counted in.

    `None` for a pickle, which has no header.

    Raises:
        StateError: A file is missing or damaged, or is packed in a way that cannot be read.
    """
    tensors: dict[str, StoredTensor] = {}
    for path in weight_names.shards_of(checkpoint):
        try:
            with weight_names.open_file(path) as stream:
                if (read_header := weight_names.header_reader(path)) is None:
                    return None
                tensors |= read_header(path, stream).tensors
        except OSError as error:
            raise weight_names.unreadable(path, error) from None
    outlines = {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}
    packings.refuse_other_packings(str(checkpoint), outlines)
    scales = packings.find_scales(outlines)
    for key, scale in scales.items():
        tensors[key] = tensors[key]._replace(nbytes=tensors[key].nbytes + tensors[scale].nbytes)
    sidecars = packings.sidecars(tensors, scales)
    keys = [key for key in tensors if key not in sidecars and not key.startswith("model_ema.")]
    return {key: tensors[key] for key in sorted(keys, key=in_natural_order)}


def in_natural_order(name: str) -> str:
    """A key by which block 2 comes before block 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)


class Contents:
    """A checkpoint's weights, grouped by each prefix under which it could hold a component."""

    def __init__(self, weights: Mapping[str, StoredTensor]) -> None:
        self.signature = signature_of(tensor.shape for tensor in weights.values())
        self._parts: dict[tuple[str, ...], list[StoredTensor]] = {(): []}
        for key, tensor in weights.items():
            names = key.split(".", _DEEPEST_PREFIX)
            for depth in range(len(names)):
                self._parts.setdefault(tuple(names[:depth]), []).append(tensor)
        self._counts = {
            prefix: sum(tensor.numel for tensor in part) for prefix, part in self._parts.items()
        }

    def part_like(self, wanted: Signature) -> list[StoredTensor]:
        """The weights under the prefix that comes nearest to a signature, and has `MOST` of it."""
        least = MOST * wanted.total()
        nearest: tuple[float, list[StoredTensor]] = (math.inf, [])
        for prefix, part in self._parts.items():
            if self._counts[prefix] < least:
                continue
            own = signature_of(tensor.shape for tensor in part)
            if (own & wanted).total() >= least and distance(own, wanted) < nearest[0]:
                nearest = distance(own, wanted), part
        return nearest[1]
