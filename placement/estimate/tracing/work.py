"""Counting what a traced call has the card do, from one block to the next."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.utils import flop_counter

from placement.models.trace_settings import NO_BLOCK, Profile, Stretch, Work
from placement.runtime.libraries import torch_private
from placement.runtime.modules.hooks import output_nodes

_ATTENTION = (torch_private.FUSED_ATTENTION, torch_private.FUSED_ATTENTION_BACKWARD)
_NO_KERNEL = frozenset(
    "empty empty_like empty_strided new_empty new_empty_strided _unsafe_view".split()
)


@attrs.define
class CountedStretch:
    """The operators from the start of one block to that of the next, in one direction.

    Sizes are kept as their factors, from which the shipped tables' polynomials are read.
    """

    block: int
    is_backward: bool
    operators: int = 0
    saved: int = 0
    products: Counter[int] = attrs.field(factory=Counter)
    """How many products of matrices, or convolutions, there are of each count of FLOPs."""
    attentions: Counter[int] = attrs.field(factory=Counter)
    operands: Counter[tuple[tuple[int, ...], int]] = attrs.field(factory=Counter)
    """How often a tensor of each shape and item size is read or written."""

    def total(self) -> Stretch:
        products = sum(flops * count for flops, count in self.products.items())
        attention = sum(flops * count for flops, count in self.attentions.items())
        touched = 0
        for (shape, itemsize), count in self.operands.items():
            touched += math.prod(shape) * itemsize * count
        return Stretch(self.block, Work(self.operators, self.saved, products, attention, touched))


def profile_of(stretches: Sequence[CountedStretch]) -> Profile:
    forward = tuple(stretch.total() for stretch in stretches if not stretch.is_backward)
    backward = tuple(stretch.total() for stretch in stretches if stretch.is_backward)
    return Profile(forward, backward)


class WorkCounter:
    """Adds each operator of one call to the stretch in which it runs."""

    def __init__(self) -> None:
        self.stretches = [CountedStretch(NO_BLOCK, is_backward=False)]
        self._first_node = 0
        """The number of the first autograd node that the running block can have made."""
        self._is_paused = False

    def watch(self, blocks: Sequence[nn.Module]) -> None:
        """A stretch begins wherever a streamer would fetch one of these blocks."""
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(functools.partial(self._pre_forward, index))
            block.register_forward_hook(functools.partial(self._post_forward, index))

    def _pre_forward(self, index: int, *_: object) -> None:
        if not self.stretches[-1].is_backward:  # Checkpointing runs a block again in backward.
            self.stretches.append(CountedStretch(index, is_backward=False))
            self._first_node = torch_private.next_node_number()

    def _post_forward(self, index: int, block: nn.Module, inputs: object, output: object) -> None:
        for node in () if self.stretches[-1].is_backward else output_nodes(output):
            if torch_private.node_number(node) >= self._first_node:
                node.register_prehook(lambda _: self.begin_backward(index))

    def begin_backward(self, block: int = NO_BLOCK) -> None:
        last = self.stretches[-1]
        if not (last.is_backward and last.block == block):
            self.stretches.append(CountedStretch(block, is_backward=True))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def count_saved(self) -> None:
        self.stretches[-1].saved += 1

    def count(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """`func` is no view."""
        if self._is_paused or func.overloadpacket.__name__ in _NO_KERNEL:
            return
        leaves = torch_private.tree_leaves((args, result))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_meta]
        if not tensors:
            return
        stretch = self.stretches[-1]
        stretch.operators += 1
        flops = flops_of(func, args, kwargs, result)
        if func.overloadpacket in _ATTENTION:
            stretch.attentions[flops] += 1
        elif flops:
            stretch.products[flops] += 1
        for tensor in tensors:
            sizes = zip(tensor.shape, tensor.stride(), strict=True)
            stored = tuple(size for size, stride in sizes if stride)  # Less what is expanded.
            stretch.operands[stored, tensor.itemsize] += 1


def flops_of(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Products of matrices, convolutions and attention count. Everything else is 0."""
    operator = func.overloadpacket
    # Torch has no formula for the attention that a trace runs, so it counts as a GPU's does.
    if operator is torch_private.FUSED_ATTENTION:
        return int(flop_counter.sdpa_flop_count(*_attention_shapes(*args[:3])))
    if operator is torch_private.FUSED_ATTENTION_BACKWARD:
        shapes = _attention_shapes(*args[1:4])
        return int(flop_counter.sdpa_backward_flop_count(args[0].shape, *shapes))
    formula = flop_counter.flop_registry.get(operator)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def _attention_shapes(*tensors: torch.Tensor) -> list[tuple[int, ...]]:
    """A key that several heads share is multiplied once for each of them."""
    batch, heads = tensors[0].shape[:2]
    return [(batch, heads, *tensor.shape[2:]) for tensor in tensors]
