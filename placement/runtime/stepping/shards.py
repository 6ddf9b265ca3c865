"""Stepping sharded weights on the card, through plain stand-ins.

Few optimizers can take a DTensor, and one that reduces over a weight may go wrong on it in silence.
So no optimizer sees one. If it works value by value, it gets this rank's rows. Any other gets the
whole weight, gathered, on every rank. Either way, state that has the weight's shape is kept as a
DTensor, which `torch.distributed.checkpoint` can load on another number of ranks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn, optim

from placement.plan.stepping import ROUNDED_AT_ONCE
from placement.runtime.libraries.torch_parallel import (
    is_dtensor,
    local_rows,
    own_rows,
    sharded_like,
)
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.host import GrowingArenas, HostMemory
from placement.runtime.memory.transfers import synchronize
from placement.runtime.stepping.block_optimizer import BlockOptimizer
from placement.runtime.stepping.parts import Part
from placement.runtime.stepping.rounding import StochasticRounding

_BY_ELEMENT = (optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop, optim.Adamax, optim.NAdam)


class ShardStep:
    """Steps one optimizer's sharded weights, a few at a time.

    One that is in RAM is stepped on `card`. With `on_host`, the state of all of them lives in RAM.
    """

    def __init__(self, host: HostMemory, card: torch.device, on_host: bool) -> None:
        self._host, self._arenas = host, GrowingArenas(host)
        self._card, self._on_host = card, on_host

    def step(
        self,
        optimizer: optim.Optimizer,
        weights: Sequence[torch.Tensor],
        rounding: StochasticRounding,
    ) -> None:
        stand_ins = {weight: nn.Parameter(torch.empty(0, dtype=weight.dtype)) for weight in weights}
        rounded = {id(stand_ins[weight]) for weight in weights if rounding.applies_to(weight)}
        blocks = BlockOptimizer(optimizer, self._host, False, StochasticRounding(rounded))
        is_whole = type(optimizer) not in _BY_ELEMENT
        with spans.plain_mode(), _standing_in(optimizer, stand_ins) as fused:
            try:
                for batch in _batches(weights, is_whole):
                    for weight in batch:
                        self._bring(optimizer, weight, stand_ins[weight], is_whole, weight in fused)
                    blocks.step(Part("shards", []), [stand_ins[weight] for weight in batch])
                    for weight in batch:
                        self._put_back(optimizer, weight, stand_ins[weight], is_whole)
            finally:
                for device in {self._card, *(weight.device for weight in weights)} - {CPU}:
                    synchronize(device)

    def _bring(
        self, optimizer: Any, weight: Any, stand_in: torch.Tensor, is_whole: bool, is_fused: bool
    ) -> None:
        place = self._card if weight.is_cpu else weight.device

        def brought(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if not (value.ndim or is_fused or self._host.owns(value)):  # A counter, kept in RAM.
                return value
            if is_dtensor(value):
                rows = local_rows(value).to(place, non_blocking=True)
                return sharded_like(value, rows).full_tensor() if is_whole else rows
            if (
                value.shape == weight.shape and not is_whole
            ):  # It was saved by a run with no shards.
                value = value[own_rows(weight)].clone()
            return value.to(place, non_blocking=place != CPU)

        stand_in.data = brought(weight)
        stand_in.grad = brought(weight.grad)
        state = optimizer.state.get(weight, {})
        optimizer.state[stand_in] = {key: brought(value) for key, value in state.items()}

    def _put_back(
        self, optimizer: Any, weight: Any, stand_in: torch.Tensor, is_whole: bool
    ) -> None:
        rows = own_rows(weight) if is_whole else slice(None)
        local_rows(weight).copy_(stand_in[rows], non_blocking=True)
        is_in_ram = self._on_host or weight.is_cpu
        state = optimizer.state[weight]
        for key, value in optimizer.state.pop(stand_in).items():
            old = state.get(key)
            if not isinstance(value, torch.Tensor) or (value.is_cpu and not value.ndim):
                state[key] = value
            elif value.shape == stand_in.shape:
                home = local_rows(old) if is_dtensor(old) else None
                kept = self._kept(value[rows], home, is_in_ram, is_a_slice=is_whole)
                state[key] = old if kept is home else sharded_like(weight, kept)
            else:
                state[key] = self._kept(value, old, is_in_ram, is_a_slice=False)
        stand_in.grad = None
        stand_in.data = torch.empty(0, dtype=stand_in.dtype)

    def _kept(self, value: torch.Tensor, home: Any, is_in_ram: bool, is_a_slice: bool) -> Any:
        """The tensor in which a piece of state stays until the next step. It had `home` before."""
        is_alike = torch.is_tensor(home) and (home.shape, home.dtype) == (value.shape, value.dtype)
        if is_alike and home.is_cpu == is_in_ram:
            return home.copy_(value, non_blocking=True)
        if is_in_ram and not value.is_cpu and value.numel():
            home = self._arenas.take(value.nbytes).view(value.dtype).view(value.shape)
            return home.copy_(value, non_blocking=True)
        if is_in_ram:
            return value.to(CPU, copy=is_a_slice)
        return value.clone() if is_a_slice else value


@contextlib.contextmanager
def _standing_in(
    optimizer: optim.Optimizer, stand_ins: dict[torch.Tensor, nn.Parameter]
) -> Iterator[set[torch.Tensor]]:
    """Yield the weights whose counters must be on the device of their step."""
    real = [group["params"] for group in optimizer.param_groups]
    fused: set[torch.Tensor] = set()
    try:
        for group in optimizer.param_groups:
            if group.get("fused") or group.get("capturable"):
                fused.update(group["params"])
            group["params"] = [stand_ins.get(weight, weight) for weight in group["params"]]
        yield fused
    finally:
        for group, weights in zip(optimizer.param_groups, real, strict=True):
            group["params"] = weights
        for stand_in in stand_ins.values():
            optimizer.state.pop(stand_in, None)


def _batches(weights: Sequence[Any], is_whole: bool) -> Iterator[list[torch.Tensor]]:
    """They are the same on every rank, although the last may have fewer rows."""
    batch: list[torch.Tensor] = []
    count = 0
    for weight in weights:
        size = weight.numel() // (1 if is_whole else weight.device_mesh.size())
        if batch and (count + size > ROUNDED_AT_ONCE or weight.device != batch[0].device):
            yield batch
            batch, count = [], 0
        batch.append(weight)
        count += size
    yield batch
