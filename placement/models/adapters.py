"""Adapters other than a LoRA on linear layers, as LyCORIS and the trainers' own code have them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import attrs

from placement.models.table import ADAPTER, CONVOLUTION, LINEAR, Row

LORA, LOHA, LOKR, FULL = "lora", "loha", "lokr", "full"
HUGE_RANK = 10**12
"""It leaves LoKr's second factor whole, and people ask for that with any rank up to it."""


@attrs.frozen(kw_only=True)
class Adapter:
    """Which layers get one, and the fp32 tensors that each of them gets."""

    kind: str
    rank: int
    conv_rank: int = 0
    """For convolutions wider than 1 x 1. With 0 they get none."""
    factor: int = -1
    """The most rows and columns of LoKr's first factor. -1 is no limit."""
    within: str = ""
    """A pattern for the layers' names. A component in which none matches has it on all."""
    builds_weights: bool = True
    """Whether each call makes a whole weight out of its tensors, and multiplies by that."""

    def layers(self, rows: Sequence[Row]) -> list[Row]:
        adaptable = [row for row in rows if row.kind in (LINEAR, CONVOLUTION) and self._rank(row)]
        return [row for row in adaptable if re.search(self.within, row.name)] or adaptable

    def rows(self, rows: Sequence[Row]) -> list[Row]:
        """Those that it adds to a component."""
        added = []
        for weight in self.layers(rows):
            layer = weight.name.removesuffix(".weight")
            for index, shape in enumerate(self._shapes(weight)):
                added.append(Row(f"{layer}.{self.kind}_{index}", shape, ADAPTER, 4, False, -1))
        return added

    def _rank(self, weight: Row) -> int:
        return self.rank if math.prod(weight.shape[2:]) == 1 else self.conv_rank

    def _shapes(self, weight: Row) -> list[tuple[int, ...]]:
        outputs, inputs, *kernel = weight.shape
        rank = self._rank(weight)
        if self.kind == FULL:
            return [weight.shape]
        if self.kind != LOKR:
            pair = [(rank, inputs, *kernel), (outputs, rank)]
            return 2 * pair if self.kind == LOHA else pair
        # The weight is the Kronecker product of two factors, and the second may have a low rank.
        first = (_divisor(outputs, self.factor), _divisor(inputs, self.factor))
        outputs, inputs = outputs // first[0], inputs // first[1]
        if rank >= max(outputs, inputs) / 2:
            return [first, (outputs, inputs, *kernel)]
        return [first, (rank, inputs, *kernel), (outputs, rank)]


def _divisor(size: int, most: int) -> int:
    """The smaller of the two numbers into which LoKr splits one side of a weight."""
    if most > 0 and size % most == 0:
        return min(most, size // most)
    limit = min(most, math.isqrt(size)) if most > 0 else math.isqrt(size)
    return max(number for number in range(1, limit + 1) if size % number == 0)
