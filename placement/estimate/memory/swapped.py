"""What another trainer's way of swapping costs beyond the weights themselves."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping

from placement.estimate.memory.calls import CACHING
from placement.estimate.memory.layout import ComponentInPhase
from placement.estimate.memory.weights import WeightSet
from placement.estimate.run import Run
from placement.units import power_of_two


def pinned_beyond_weights(
    run: Run, phase: str, components: Mapping[str, ComponentInPhase]
) -> Counter[str]:
    """torch's allocator for pinned memory rounds each tensor up to a power of two."""
    lost: Counter[str] = Counter()
    has_started = phase not in ("load", *CACHING)
    for name, swapping in run.habits.swapping.items():
        weights = components[name].weights if name in components else None
        if weights is None or not (has_started or swapping.pinned_from == "load"):
            continue
        label = f"pinned memory for {name}"
        for block in swapping.pinned_buffers:
            own = weights.blocks[block]
            lost[label] += own.nbytes + _lost_by_pinning(own, None)
        unquantized = weights.base_itemsize if swapping.pins_unquantized else None
        for block in (swapping.blocks or ()) if swapping.pinned_from else ():
            lost[label] += _lost_by_pinning(weights.blocks[block], unquantized)
    return lost


@functools.lru_cache(maxsize=1024)
def _lost_by_pinning(block: WeightSet, unquantized_itemsize: int | None) -> int:
    """What is pinned before it is quantised is lost altogether."""
    lost = 0
    for weight in block.weights:
        if unquantized_itemsize and weight.itemsize == 1:
            lost += _rounded_up(weight.numel * unquantized_itemsize)
        else:
            lost += _rounded_up(weight.payload_bytes) - weight.payload_bytes
    return lost


def spread_of_choice(run: Run, component: ComponentInPhase) -> int:
    """Two standard deviations of the bytes that stay, if each layer is offloaded by chance."""
    swapping, weights = run.habits.swapping.get(component.name), component.weights
    if swapping is None or weights is None or not (swapping.is_random and swapping.blocks):
        return 0
    chance = len(swapping.blocks) / weights.table.blocks
    return int(2 * math.sqrt(chance * (1 - chance) * _sum_of_squares(weights)))


@functools.lru_cache(maxsize=64)
def _sum_of_squares(weights: WeightSet) -> int:
    return sum(weight.nbytes**2 for weight in weights.weights if weight.row.block >= 0)


def _rounded_up(size: int) -> int:
    return power_of_two(size) if size else 0
