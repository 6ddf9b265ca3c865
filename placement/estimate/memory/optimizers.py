"""The state that each optimizer keeps, and what its step needs on top."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from placement.estimate.memory.weights import Weight, WeightSet
from placement.plan.parallel import BY_ELEMENT_OPTIMIZERS, COUPLED_OPTIMIZERS
from placement.plan.stepping import ROUNDED_AT_ONCE, cut_into_pieces


class Cost(NamedTuple):
    state: int
    step: int
    """The temporaries of one step."""
    tensors: int
    """How many tensors of state each parameter has."""
    is_all_at_once: bool = False
    """Whether the temporaries of all blocks add up in one `step()`."""


class Piece(NamedTuple):
    """Streamed weights that visit the card together."""

    weights: WeightSet
    cost: Cost

    @property
    def upload_bytes(self) -> int:
        """They bring their gradients and their state."""
        return 2 * self.weights.gradient_bytes + self.cost.state


_WIDENED = {"adamw": 5, "adamw8bit": 2, "sgd": 2, "lion": 4, "prodigy": 4}
"""The fp32 tensors that a 16-bit weight has while it is stepped, to be rounded stochastically.

Adafactor makes such copies anyway, and `adamw_bf16` keeps the lost bits by itself.
"""


@functools.lru_cache(maxsize=64)
def cost_by_block(optimizer: str, learners: WeightSet, rounds: bool) -> dict[int, Cost]:
    blocks = learners.blocks.items()
    return {block: _cost_of_step(optimizer, weights, rounds) for block, weights in blocks}


@functools.lru_cache(maxsize=64)
def pieces_by_block(optimizer: str, learners: WeightSet, rounds: bool) -> dict[int, list[Piece]]:
    """The pieces in which each block comes to the card for `step()`, if it is streamed."""
    found: dict[int, list[Piece]] = {}
    for block, own in learners.blocks.items():
        if own.gathered_bytes:
            found[block] = _batches_of_shards(optimizer, own, rounds)
            continue
        found[block] = []
        for cut in cut_into_pieces([weight.numel for weight in own.weights]):
            weights = WeightSet(own.weights[cut.start : cut.stop])
            cost = _cost_of_step(optimizer, weights, rounds)
            found[block].append(Piece(weights, cost))
    return found


@functools.lru_cache(maxsize=256)
def in_visit(optimizer: str, learners: WeightSet, rounds: bool, streamed: tuple[int, ...]) -> int:
    """The most that the visit of these blocks takes on the card."""
    by_block = pieces_by_block(optimizer, learners, rounds)
    pieces = [piece for block in streamed for piece in by_block[block]]
    if learners.gathered_bytes:  # No copy overlaps a step.
        return max(piece.upload_bytes + piece.cost.step for piece in pieces)
    return most_in_turns([p.upload_bytes for p in pieces], [p.cost.step for p in pieces])


def most_in_turns(cargoes: Sequence[int], steps: Sequence[int]) -> int:
    """While one turn is stepped, the last one's cargo goes down and the next one's comes up."""
    needs = [step + sum(cargoes[max(i - 1, 0) : i + 2]) for i, step in enumerate(steps)]
    return max(needs, default=0)


@functools.lru_cache(maxsize=1024)
def as_stepped(optimizer: str, learners: WeightSet) -> WeightSet:
    """What the optimizer is given of weights that may be sharded: a rank's rows, or the whole."""
    if not learners.gathered_bytes:
        return learners
    stand_ins = []
    for weight in learners.weights:
        numel = weight.own_numel if optimizer in BY_ELEMENT_OPTIMIZERS else weight.numel
        stand_ins.append(weight._replace(numel=numel, nbytes=numel * weight.itemsize, ranks=1))
    return WeightSet(stand_ins)


@functools.lru_cache(maxsize=1024)
def gathered_for_step(optimizer: str, learners: WeightSet) -> int:
    """The sharded weights, their gradients and their state of the same shape, if it needs them."""
    if optimizer in BY_ELEMENT_OPTIMIZERS or not learners.gathered_bytes:
        return 0
    whole = as_stepped(optimizer, WeightSet(w for w in learners.weights if w.ranks > 1))
    state = 0 if optimizer == "adafactor" else _cost(optimizer, whole).state
    return 2 * whole.gradient_bytes + state


@functools.lru_cache(maxsize=1024)
def _batches_of_shards(optimizer: str, block: WeightSet, rounds: bool) -> list[Piece]:
    """A block's sharded weights are stepped a few at a time."""
    batches: list[list[Weight]] = []
    count = 0
    for weight, stand_in in zip(block.weights, as_stepped(optimizer, block).weights, strict=True):
        if not batches or count + stand_in.numel > ROUNDED_AT_ONCE:
            batches.append([])
            count = 0
        batches[-1].append(weight)
        count += stand_in.numel
    pieces = []
    for weights in map(WeightSet, batches):
        step = _cost_of_step(optimizer, as_stepped(optimizer, weights), rounds).step
        step += gathered_for_step(optimizer, weights)
        cost = _cost(optimizer, weights)._replace(step=step, is_all_at_once=False)
        pieces.append(Piece(weights, cost))
    return pieces


def _cost_of_step(optimizer: str, learners: WeightSet, rounds: bool) -> Cost:
    cost = _cost(optimizer, learners)
    if learners.gathered_bytes:
        step = max(piece.cost.step for piece in _batches_of_shards(optimizer, learners, rounds))
        return cost._replace(step=step, is_all_at_once=False)
    sizes = [weight.numel for weight in learners.weights if weight.itemsize == 2]
    if not (rounds and sizes and optimizer in _WIDENED):
        return cost
    is_whole = optimizer in COUPLED_OPTIMIZERS
    at_once = sum(sizes) if is_whole else max(*sizes, min(ROUNDED_AT_ONCE, sum(sizes)))
    return cost._replace(step=4 * _WIDENED[optimizer] * at_once, is_all_at_once=is_whole)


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
        "adamw_bf16": (3 * 2 * sum(weight.own_numel for weight in weights), 3),
        "lion": (size, 1),
        "prodigy": (4 * size, 4),
        "adafactor": (sum(map(_factored, weights)), 2),
    }[optimizer]
    return Cost(state, 3 * 4 * largest, tensors)


def _eight_bit(weight: Weight) -> int:
    """bitsandbytes keeps small parameters' moments in fp32, and a scale per 256 of the rest."""
    n, own = weight.numel, weight.own_numel
    return 8 * own if n < 4096 else 2 * (own + 4 * math.ceil(n / 256))


def _factored(weight: Weight) -> int:
    shape = weight.row.shape
    if len(shape) < 2:
        return 4 * weight.numel
    return 4 * math.prod(shape[:-2]) * (shape[-2] + shape[-1])
