"""Where the elements of a weight lie in a file's tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch


class View(NamedTuple):
    """Elements of one stored tensor, as `as_strided` of its contiguous form gives them."""

    key: str
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Arranged(NamedTuple):
    """One weight: its views, each flattened in order, joined end to end, then given `shape`."""

    shape: tuple[int, ...]
    views: tuple[View, ...]
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Arithmetic on the values. With no views, it is given zeros of `shape`."""


Layout = dict[str, Arranged]
Converter = Callable[[Layout], Layout]
Renames = Sequence[tuple[str, str]]
"""Regular expressions with their replacements, which apply one after another."""


def whole(key: str, shape: tuple[int, ...]) -> Arranged:
    """A stored tensor as it is."""
    stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Arranged(shape, (View(key, 0, shape, stride),))


def add(layout: Layout, name: str, weight: Arranged) -> None:
    """A second tensor for one name gets a name that no model has, so that it is not lost."""
    if name in layout:
        name = f"{name}.duplicate_{len(layout)}"
    layout[name] = weight


def renamed(layout: Layout, renames: Renames) -> Layout:
    patterns = [(re.compile(pattern), replacement) for pattern, replacement in renames]
    result: Layout = {}
    for name, weight in layout.items():
        for pattern, replacement in patterns:
            name = pattern.sub(replacement, name)
        add(result, name, weight)
    return result
