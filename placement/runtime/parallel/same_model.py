"""Giving every rank rank 0's frozen weights and buffers, as DDP does for a model that it wraps.

Nearly always they are alike already. So the ranks compare fingerprints, and send only what differs.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from placement.errors import StateError
from placement.log import logger
from placement.runtime.libraries import torch_parallel
from placement.runtime.libraries.torch_private import is_persistent, own_buffers
from placement.runtime.loading.read_back import released_weight
from placement.runtime.memory import spans
from placement.runtime.memory.fingerprint import digests
from placement.runtime.modules.blocks import is_part_of_a_weight
from placement.runtime.modules.inventory import ComponentInventory, TensorRef
from placement.runtime.parallel.ranks import Meet, Ranks

Summaries = dict[str, tuple[int, int]]
"""By a tensor's name, its size in bytes and a digest of them."""


class SameModel:
    """Compares tensors across the ranks, all of which must make each call.

    It holds the slots of the buffers in which a forward may keep statistics.
    """

    def __init__(self, ranks: Ranks, card: torch.device, meet: Meet) -> None:
        self._ranks, self._card, self._meet = ranks, card, meet
        self._statistics: dict[str, tuple[nn.Module, str]] = {}

    def share_all(self, components: Iterable[ComponentInventory]) -> None:
        """Their weights and buffers, less the shards."""
        tensors, unsaved = {}, set()
        for component in components:
            for ref in component.refs:
                is_wanted = is_part_of_a_weight(ref) or ref.kind == "buffer"
                if is_wanted and not torch_parallel.is_dtensor(ref.weight):
                    tensors[name := _name(component, ref)] = ref.tensor
                    if ref.kind == "buffer" and not _is_saved(ref):
                        unsaved.add(name)
        self._share(tensors, may_be_caches=unsaved)

    def watch_statistics(self, components: Iterable[ComponentInventory]) -> None:
        """A buffer that no state dict has is a cache, and may rightly follow a rank's own batch."""
        self._statistics = {}
        for component in components:
            for ref in component.others:
                if ref.kind == "buffer" and _is_saved(ref) and not is_part_of_a_weight(ref):
                    self._statistics[_name(component, ref)] = (ref.holder, ref.key)

    def share_statistics(self) -> None:
        slots = self._statistics.items()
        self._share({name: own_buffers(holder).get(key) for name, (holder, key) in slots})

    def _share(self, tensors: Mapping[str, Any], may_be_caches: Collection[str] = ()) -> None:
        with spans.plain_mode():
            own = _summaries(_bytes_of(tensors))
            totals = self._meet("compare its weights and buffers", zlib.crc32(repr(own).encode()))
            if len(set(totals)) == 1:
                return
            # A released weight is its checkpoint's, and another rank may have changed its own.
            present = self._meet("list its weights and buffers", list(own))
            for name in set().union(*present) & tensors.keys():
                if weight := released_weight(tensors[name]):
                    weight.bring(holds=True)
            buffers = _bytes_of(tensors)
            everyones = self._meet("find the weights and buffers that differ", _summaries(buffers))
            differing = _differing(everyones, may_be_caches)
            self._ranks.broadcast([buffers[name] for name in differing], self._card)
        logger.debug("%d weights and buffers are given rank 0's values", len(differing))


def _name(component: ComponentInventory, ref: TensorRef) -> str:
    return f"{component.name}.{component.path(ref)}"


def _is_saved(buffer: TensorRef) -> bool:
    return is_persistent(buffer.holder, buffer.key)


def _bytes_of(tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Of those that are in memory. Aliases count once, under one of their names."""
    names = {}
    for name, tensor in tensors.items():
        if tensor is not None and spans.has_bytes(tensor) and tensor.numel() and not tensor.is_meta:
            names[tensor] = name
    return {names[span.first]: span.bytes() for span in spans.group(names)}


def _summaries(buffers: Mapping[str, torch.Tensor]) -> Summaries:
    pairs = zip(buffers, digests(list(buffers.values())), strict=True)
    return {name: (len(buffers[name]), digest) for name, digest in pairs}


def _differing(everyones: Sequence[Summaries], may_be_caches: Collection[str]) -> list[str]:
    """The names of those that every rank has, and that are not the same on all of them."""
    found = []
    for name in everyones[0]:
        if not all(name in each for each in everyones):
            continue
        sizes, contents = zip(*(each[name] for each in everyones), strict=True)
        odd = [rank for rank, size in enumerate(sizes) if size != sizes[0]]
        if odd and name not in may_be_caches:
            raise StateError(
                f"{name!r} has {sizes[odd[0]]:,} bytes on rank {odd[0]}, and {sizes[0]:,} on rank "
                "0. Build the same model on every rank."
            )
        if not odd and len(set(contents)) > 1:
            found.append(name)
    return found
