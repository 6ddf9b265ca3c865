"""What another trainer's way of swapping costs beyond the weights themselves."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from placement.estimate.memory.calls import CACHING
from placement.estimate.memory.layout import ComponentInPhase
from placement.estimate.run import Run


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
            lost[label] += sum(_rounded_up(w.payload_bytes) for w in weights.blocks[block].weights)
        for block in (swapping.blocks or ()) if swapping.pinned_from else ():
            for weight in weights.blocks[block].weights:
                if swapping.pins_unquantized and weight.itemsize == 1:
                    lost[label] += _rounded_up(weight.numel * weights.base_itemsize)
                else:
                    lost[label] += _rounded_up(weight.payload_bytes) - weight.payload_bytes
    return lost


def spread_of_choice(run: Run, component: ComponentInPhase) -> int:
    """Two standard deviations of the bytes that stay, if each layer is offloaded by chance."""
    swapping, weights = run.habits.swapping.get(component.name), component.weights
    if swapping is None or weights is None or not (swapping.is_random and swapping.blocks):
        return 0
    chance = len(swapping.blocks) / weights.table.blocks
    squares = sum(weight.nbytes**2 for weight in weights.weights if weight.row.block >= 0)
    return int(2 * math.sqrt(chance * (1 - chance) * squares))


def _rounded_up(size: int) -> int:
    return 1 << (size - 1).bit_length() if size else 0
