"""Giving every rank rank 0's frozen weights and buffers, as DDP does for a model that it wraps.

Nearly always they are alike already. So the ranks compare fingerprints, and send only what differs.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from placement.errors import StateError
from placement.log import logger
from placement.runtime.libraries import torch_parallel, torch_private
from placement.runtime.libraries.quantizers.registry import is_payload
from placement.runtime.memory import spans
from placement.runtime.memory.fingerprint import fingerprints
from placement.runtime.modules.blocks import is_part_of_a_weight
from placement.runtime.modules.inventory import ComponentInventory, TensorRef
from placement.runtime.parallel.ranks import Meet, Ranks


def saved_tensors(components: Iterable[ComponentInventory]) -> dict[str, torch.Tensor]:
    """By name, what their state dicts are made of, less the shards."""
    found = {}
    for component in components:
        for ref in component.refs:
            is_saved = is_part_of_a_weight(ref) or _is_saved_buffer(ref)
            if is_saved and not torch_parallel.is_dtensor(ref.weight):
                found[f"{component.name}.{component.path(ref)}"] = ref.tensor
    return found


def saved_buffers(components: Iterable[ComponentInventory]) -> dict[str, tuple[Any, str]]:
    """By name, the module and the key of each buffer in which a forward may keep statistics."""
    found = {}
    for component in components:
        for ref in component.others:
            if _is_saved_buffer(ref) and not is_payload(ref.holder, ref.tensor):
                found[f"{component.name}.{component.path(ref)}"] = (ref.holder, ref.key)
    return found


def _is_saved_buffer(ref: TensorRef) -> bool:
    """Any other is a cache, and may rightly follow the size of a rank's own batch."""
    return ref.kind == "buffer" and torch_private.is_persistent(ref.holder, ref.key)


def make_same(tensors: Mapping[str, Any], ranks: Ranks, meet: Meet, card: torch.device) -> None:
    """Every rank must call this. A released tensor is passed over, as it is its checkpoint's."""
    with spans.plain_mode():
        present = {name: tensor for name, tensor in tensors.items() if _is_present(tensor)}
        names = {id(tensor): name for name, tensor in present.items()}
        buffers = {}
        for span in spans.group(present.values()):
            buffers[names[id(span.first)]] = span.bytes()
        differing = _differing(buffers, meet)
        ranks.broadcast([buffers[name] for name in differing], card)
    if differing:
        logger.debug("%d tensors, such as %r, now are rank 0's", len(differing), differing[0])


def _is_present(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and spans.has_bytes(tensor) and tensor.numel() > 0


def _differing(buffers: Mapping[str, torch.Tensor], meet: Meet) -> list[str]:
    """The names of those that every rank has, and that are not the same on all of them."""
    own = {}
    for name, fingerprint in zip(buffers, fingerprints(list(buffers.values())), strict=True):
        own[name] = (len(buffers[name]), hash(fingerprint))
    if len(set(meet("compare its weights and buffers", zlib.crc32(repr(own).encode())))) == 1:
        return []
    everyones = meet("find the weights and buffers that differ", own)
    found = []
    for name in everyones[0]:
        if not all(name in each for each in everyones):
            continue
        sizes, digests = zip(*(each[name] for each in everyones), strict=True)
        for rank, size in enumerate(sizes):
            if size != sizes[0]:
                raise StateError(
                    f"{name!r} has {size:,} bytes on rank {rank}, and {sizes[0]:,} on rank 0. "
                    "Build the same model on every rank."
                )
        if len(set(digests)) > 1:
            found.append(name)
    return found
