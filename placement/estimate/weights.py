"""A component's bytes under a plan: its casts, its LoRA, its quantisation and what learns."""

from __future__ import annotations

import fnmatch
import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from placement.errors import PlanError, quote
from placement.estimate.tables import table as tables
from placement.estimate.tables.table import Row, Table

ATTENTION = (
    *("to_q", "to_k", "to_v", "to_out.0"),
    *("q_proj", "k_proj", "v_proj", "out_proj", "o_proj"),
    *("q", "k", "v", "o"),
)
# CUDA's allocator hands out multiples of this.
GRANULE = 512


@attrs.frozen(kw_only=True)
class WeightSettings:
    """What a plan does to one component's weights."""

    frozen: int | None
    """The itemsize of frozen weights, or `None` where they are not cast."""
    trainable: int | None
    selectors: frozenset[str]
    """Everything that learns in some phase."""
    lora: tuple[str, ...]
    rank: int
    quantize: str | None


class Weight(NamedTuple):
    row: Row
    numel: int
    itemsize: int
    nbytes: int


def rounded(nbytes: int) -> int:
    return -(-nbytes // GRANULE) * GRANULE


def lora_layers(rows: Sequence[Row], targets: Sequence[str]) -> list[Row]:
    """The weights of the layers that these targets name, as PEFT matches them."""
    endings = tuple(
        f".{name}.weight"
        for target in targets
        for name in (ATTENTION if target == "attention" else (target,))
    )
    return [
        row
        for row in rows
        if (row.kind == tables.LINEAR and "all-linear" in targets)
        or (row.kind in (tables.LINEAR, tables.CONVOLUTION) and f".{row.name}".endswith(endings))
    ]


def matches(row: Row, selector: str) -> bool:
    if row.kind in (tables.BUFFER, tables.IDLE) or selector == "none":
        return False
    if selector in ("all", "lora", "embedding"):
        return selector == "all" or row.kind == (
            tables.ADAPTER if selector == "lora" else tables.TOKENS
        )
    return fnmatch.fnmatchcase(row.name, selector)


@attrs.frozen(eq=False, slots=False)
class TrainableWeights:
    """The part of a component that learns in one phase."""

    weights: Sequence[Weight]
    frozen_by_block: Sequence[int]

    @functools.cached_property
    def count(self) -> int:
        return sum(weight.numel for weight in self.weights)

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @functools.cached_property
    def slack(self) -> int:
        return sum(rounded(weight.nbytes) for weight in self.weights) - self.nbytes


class Weights:
    def __init__(self, table: Table, settings: WeightSettings) -> None:
        self.table, self.settings = table, settings
        rows = list(table.rows)
        if settings.lora and not any(row.kind == tables.ADAPTER for row in rows):
            rows += _lora_rows(rows, settings)
        self.all = [_size(row, settings) for row in rows]
        added = (tables.BUFFER, tables.ADAPTER)
        self.parameters = sum(w.numel for w in self.all if w.row.kind not in added)
        self.nbytes = sum(weight.nbytes for weight in self.all)
        self.slack = sum(rounded(weight.nbytes) for weight in self.all) - self.nbytes
        # A quantised weight's scales and code table are allocations of their own.
        self.slack += sum(
            2 * GRANULE for w in self.all if w.row.kind == tables.LINEAR and w.itemsize == 1
        )
        self.adapter_bytes = sum(w.nbytes for w in self.all if w.row.kind == tables.ADAPTER)
        self.largest = sorted(self.all, key=lambda weight: (-weight.nbytes, weight.row.name))[:10]
        self.first_adapter = next((w for w in self.all if w.row.kind == tables.ADAPTER), None)
        base = Counter(w.itemsize for w in self.all if w.row.kind not in added and not w.row.kept)
        base.pop(1, None)
        self.base_itemsize = max(base, key=base.__getitem__, default=4)
        self.learners = functools.cache(self._learners)
        self.has_match = functools.cache(lambda s: any(matches(w.row, s) for w in self.all))

    @functools.cached_property
    def lora(self) -> tuple[str, ...]:
        """The LoRA's targets in their usual spelling, under which a trace may be stored."""
        targets, rows = self.table.lora or self.settings.lora, self.table.rows
        layers = lora_layers(rows, targets)
        usual = (("attention",), ("all-linear",))
        return next((other for other in usual if lora_layers(rows, other) == layers), targets)

    def _learners(self, selectors: tuple[str, ...]) -> TrainableWeights:
        chosen, blocks = [], [0] * self.table.blocks
        for weight in self.all:
            if any(matches(weight.row, selector) for selector in selectors):
                chosen.append(weight)
            elif weight.row.block >= 0:
                blocks[weight.row.block] += weight.nbytes
        return TrainableWeights(chosen, blocks)


@functools.lru_cache(maxsize=64)
def weigh(table: Table, settings: WeightSettings) -> Weights:
    return Weights(table, settings)


def _lora_rows(rows: Sequence[Row], settings: WeightSettings) -> list[Row]:
    added = []
    for layer in lora_layers(rows, settings.lora):
        outputs, inputs, *kernel = layer.shape
        stem, rank = layer.name.removesuffix("weight"), settings.rank
        shapes = {"A": (rank, inputs, *kernel), "B": (outputs, rank, *[1] * len(kernel))}
        added += [
            Row(f"{stem}lora_{part}.default.weight", shape, tables.ADAPTER, 4, False, -1)
            for part, shape in shapes.items()
        ]
    return added


def _size(row: Row, settings: WeightSettings) -> Weight:
    numel = math.prod(row.shape)
    if row.nbytes is not None:
        return Weight(row, numel, row.itemsize, row.nbytes)
    selectors = settings.selectors
    learns = any(matches(row, selector) for selector in selectors)
    if settings.quantize and row.kind == tables.LINEAR and not row.kept:
        if learns:
            raise PlanError(
                f"{quote(row.name)} would be quantised, and so cannot learn. Train a LoRA, or "
                "take the component out of workload.quantize."
            )
        # nf4 has an fp32 scale per 64 weights; the 8-bit kinds have one per row.
        nf4 = settings.quantize == "nf4"
        return Weight(row, numel, 1, numel // 2 + numel // 16 if nf4 else numel + 4 * row.shape[0])
    cast = settings.trainable if learns or "embedding" in selectors else settings.frozen
    itemsize = row.itemsize if row.kept or cast is None else cast
    return Weight(row, numel, itemsize, numel * itemsize)
