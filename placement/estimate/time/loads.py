"""What a step asks of the card beyond its traces: unpacking weights, and the optimizer."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from placement.checkpoints.packings import is_gguf
from placement.estimate.habits import Unpacker
from placement.estimate.memory.weights import ComponentWeights, Weight, WeightSet
from placement.models.table import LINEAR, TOKENS
from placement.models.trace_settings import Work
from placement.plan.quantization import FP8, INT8, NF4, UNPACKED_AT_ONCE
from placement.plan.stepping import ROUNDED_AT_ONCE

# The CPU's time for other operators, beside that for one of a model's, on the null CUDA device.
_CHECKPOINTED = 1.4
_IN_OPTIMIZER = 0.35


class Load(NamedTuple):
    """Some work for the card, and for the CPU that launches it. See `Work` for the counts."""

    operators: int = 0
    launches: float = 0
    """The CPU's time, counted in that of one of a model's operators."""
    products: int = 0
    attention: int = 0
    touched: float = 0

    @classmethod
    def of(cls, work: Work, is_checkpointed: bool) -> Load:
        launches = work.operators * (_CHECKPOINTED if is_checkpointed else 1)
        return cls(work.operators, launches, work.products, work.attention, work.touched)


def total(loads: Iterable[Load]) -> Load:
    return Load(*map(sum, zip(*loads, strict=True)))


class _Unpacking(NamedTuple):
    """What one use of a quantised weight adds, as its library's kernels were counted on CUDA."""

    operators: int
    launches: float
    """That includes the library's own Python."""
    touched: float
    """In bytes for each value."""
    is_redone: bool
    """Whether backward unpacks it again. Otherwise autograd keeps the forward's copy."""


_LIBRARIES = {
    FP8: _Unpacking(4, 5, 19, False),
    NF4: _Unpacking(1, 5, 2.6, True),
    INT8: _Unpacking(3, 7, 3.5, True),
}
_TRAINERS = {
    Unpacker.CAST: _Unpacking(2, 2, 7, False),
    Unpacker.FP8_PRODUCTS: _Unpacking(22, 45, 19, True),  # From published times alone.
}
# A Placer's own packed weights. These go a piece at a time, and are counted for each piece.
_FROM_FP8 = _Unpacking(1, 5, 3, True)
_FROM_SCALED_FP8 = _Unpacking(3, 5, 19, True)
_FROM_GGUF = _Unpacking(10, 8, 30, True)


@functools.lru_cache(maxsize=64)
def unpacking_by_block(
    weights: ComponentWeights, unpacker: Unpacker | None
) -> dict[int, tuple[Load, Load]]:
    """For each block with quantised weights: what they add to a forward, and to a backward."""
    method = weights.table.quantize or weights.parameters.settings.quantize
    found = {}
    for block, own in weights.blocks.items():
        forward, backward = [], []
        for weight in own.weights:
            if weight.itemsize == 1 and weight.row.kind != TOKENS:
                load, is_redone = _unpacking(weight, method, unpacker)
                forward.append(load)
                backward += [load] * is_redone
        if forward:
            found[block] = total(forward), total(backward)
    return found


def _unpacking(weight: Weight, method: str | None, unpacker: Unpacker | None) -> tuple[Load, bool]:
    stored, pieces = weight.row.stored, 1
    if stored and weight.row.is_packed:
        kind = _FROM_SCALED_FP8 if stored.nbytes > weight.numel else _FROM_FP8
        kind = _FROM_GGUF if is_gguf(stored.dtype) else kind
        pieces = 1 if kind is _FROM_FP8 else -(-weight.numel // UNPACKED_AT_ONCE)
    elif method in _LIBRARIES and weight.row.kind == LINEAR:
        kind = _TRAINERS[unpacker] if unpacker and method == FP8 else _LIBRARIES[method]
    else:
        return Load(), False
    touched = kind.touched * weight.numel
    return Load(pieces * kind.operators, pieces * kind.launches, touched=touched), kind.is_redone


class _Kernels(NamedTuple):
    """One optimizer's step, as counted on CUDA or, for the last three below, read from source."""

    per_call: int
    """Operators that take all of a call's weights at once."""
    per_matrix: int
    per_vector: int
    passes: int
    """How many times it reads or writes as many values as a weight has."""
    rounded_states: int = 0
    """Its tensors of state that have a 16-bit weight's dtype."""


_OPTIMIZERS = {
    "adamw": _Kernels(8, 0, 0, 14, 2),
    "sgd": _Kernels(1, 0, 0, 3),
    "adafactor": _Kernels(0, 24, 16, 21),
    "adamw8bit": _Kernels(0, 1, 1, 4),
    "lion": _Kernels(0, 6, 6, 14, 1),
    "prodigy": _Kernels(0, 20, 20, 40, 4),
    "adamw_bf16": _Kernels(0, 30, 30, 100),
}
_WIDENING_BYTES, _ROUNDING_BYTES, _ROUNDING_OPERATORS = 6, 50, 6
"""For each value of a tensor that is stepped in fp32, and for each `ROUNDED_AT_ONCE` of them."""


@functools.lru_cache(maxsize=1024)
def optimizer_step(optimizer: str, learners: WeightSet, rounds: bool, is_own_call: bool) -> Load:
    """The step of one block's learners. Blocks that are stepped together share a call."""
    kernels = _OPTIMIZERS[optimizer]
    rounds = rounds and optimizer != "adamw_bf16"  # It keeps the lost bits by itself.
    operators = rounding = touched = in_call = 0
    calls = int(is_own_call)
    for weight in learners.weights:
        operators += kernels.per_matrix if len(weight.row.shape) > 1 else kernels.per_vector
        is_rounded = rounds and weight.itemsize == 2
        is_widened = is_rounded or optimizer == "adafactor"
        touched += kernels.passes * weight.numel * (4 if is_widened else weight.itemsize)
        if is_rounded:
            widened, rounded = 2 + kernels.rounded_states, 1 + kernels.rounded_states
            chunks = -(-weight.numel // ROUNDED_AT_ONCE)
            rounding += widened + rounded * chunks * _ROUNDING_OPERATORS
            touched += weight.numel * (widened * _WIDENING_BYTES + rounded * _ROUNDING_BYTES)
            if not calls or (in_call and in_call + weight.numel > ROUNDED_AT_ONCE):
                calls, in_call = calls + 1, 0
            in_call += weight.numel
        elif is_widened and weight.itemsize == 2:
            operators += 3  # It casts the weight and its gradient, and copies the result back.
    operators += calls * kernels.per_call
    launches = _IN_OPTIMIZER * operators + rounding + len(learners.weights)
    return Load(operators + rounding, launches, touched=touched)
