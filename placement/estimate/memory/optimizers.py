"""The state that each optimizer keeps, and what its step needs on top."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

from placement.estimate.memory.weights import Weight, WeightSet
from placement.plan.stepping import COUPLED_OPTIMIZERS, ROUNDED_AT_ONCE


class Cost(NamedTuple):
    state: int
    step: int
    """The temporaries of one step."""
    tensors: int
    """How many tensors of state each parameter has."""
    is_all_at_once: bool = False
    """Whether the temporaries of all blocks add up in one `step()`."""


_WIDENED = {"adamw": 5, "adamw8bit": 2, "sgd": 2, "lion": 4, "prodigy": 4}
"""The fp32 tensors that a 16-bit weight has while it is stepped, to be rounded stochastically.

Adafactor makes such copies anyway, and `adamw_bf16` keeps the lost bits by itself.
"""


@functools.lru_cache(maxsize=64)
def cost_by_block(optimizer: str, learners: WeightSet, rounds: bool) -> dict[int, Cost]:
    costs = {}
    for block, weights in learners.blocks.items():
        cost = _cost(optimizer, weights)
        sizes = [weight.numel for weight in weights.weights if weight.itemsize == 2]
        if rounds and sizes and optimizer in _WIDENED:
            is_whole = optimizer in COUPLED_OPTIMIZERS
            at_once = sum(sizes) if is_whole else max(*sizes, min(ROUNDED_AT_ONCE, sum(sizes)))
            cost = cost._replace(step=4 * _WIDENED[optimizer] * at_once, is_all_at_once=is_whole)
        costs[block] = cost
    return costs


def step_of_all(costs: Collection[Cost]) -> int:
    together = sum(cost.step for cost in costs if cost.is_all_at_once)
    return max([together, *(cost.step for cost in costs)])


def _cost(optimizer: str, learners: WeightSet) -> Cost:
    size, weights = learners.gradient_bytes, learners.weights
    largest = max((weight.numel for weight in weights), default=0)
    if optimizer == "adamw":
        # The default foreach step takes the square root of every second moment at once.
        return Cost(2 * size, size, 2, is_all_at_once=True)
    if optimizer == "adamw8bit":
        return Cost(sum(map(_eight_bit, weights)), 0, 2)
    if optimizer == "sgd":
        return Cost(0, 0, 0)
    # The rest go parameter by parameter, with up to three fp32 temporaries.
    state, tensors = {
        "adamw_bf16": (3 * 2 * learners.count, 3),
        "lion": (size, 1),
        "prodigy": (4 * size, 4),
        "adafactor": (sum(map(_factored, weights)), 2),
    }[optimizer]
    return Cost(state, 3 * 4 * largest, tensors)


def _eight_bit(weight: Weight) -> int:
    """bitsandbytes keeps small parameters' moments in fp32, and a scale per 256 of the rest."""
    n = weight.numel
    return 8 * n if n < 4096 else 2 * (n + 4 * math.ceil(n / 256))


def _factored(weight: Weight) -> int:
    shape = weight.row.shape
    if len(shape) < 2:
        return 4 * weight.numel
    return 4 * math.prod(shape[:-2]) * (shape[-2] + shape[-1])
