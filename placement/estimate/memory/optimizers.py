"""The state that each optimizer keeps, and what its step needs on top."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from placement.estimate.memory.weights import Weight, WeightSet


class Cost(NamedTuple):
    state: int
    step: int
    """The temporaries of one step."""
    tensors: int
    """How many tensors of state each parameter has."""


@functools.lru_cache(maxsize=64)
def cost_by_block(optimizer: str, learners: WeightSet) -> dict[int, Cost]:
    return {block: _cost(optimizer, weights) for block, weights in learners.blocks.items()}


def step_of_all(optimizer: str, costs: Iterable[Cost]) -> int:
    steps = [cost.step for cost in costs]
    return sum(steps) if optimizer == "adamw" else max(steps, default=0)


def _cost(optimizer: str, learners: WeightSet) -> Cost:
    size, weights = learners.gradient_bytes, learners.weights
    largest = max((weight.numel for weight in weights), default=0)
    if optimizer == "adamw":
        # The default foreach step takes the square root of every second moment at once.
        return Cost(2 * size, size, 2)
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
