"""A number that a script reads from shards is that of the whole weight.

`weight.grad.norm()` is a DTensor whose reduction over the ranks is still due. torch's `.item()`
gives the rank's own part of it, and so do `float()`, `bool()` and `if`, which are the same
operator. Before 2.14, torch also adds up such norms as if they were sums.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from placement.errors import StateError
from placement.runtime.libraries import torch_parallel
from placement.runtime.parallel.ranks import Ranks

_ranks_by_group: weakref.WeakValueDictionary[str, Ranks] = weakref.WeakValueDictionary()


def complete_numbers(ranks: Ranks) -> None:
    """For the shards of these ranks, from now on: a sharded model outlasts its Placer."""
    _ranks_by_group[ranks.group.group_name] = ranks
    aten = torch.ops.aten
    torch_parallel.convert_input(torch_parallel.ITEM, _whole)
    for operator in (aten.sum.default, aten.sum.dim_IntList, aten.nansum.default):
        torch_parallel.convert_input(operator, _whole_if_norms)


def _whole_if_norms(tensor: Any) -> Any:
    return _whole(tensor) if hasattr(tensor.placements[0], "norm_type") else tensor


def _whole(tensor: Any) -> Any:
    """The same on every rank. A DTensor that is not ours is left as it is."""
    from torch.distributed.tensor import Replicate

    mesh = tensor.device_mesh
    ranks = _ranks_by_group.get(mesh.get_group().group_name) if mesh.ndim == 1 else None
    if ranks is None or tensor.placements[0].is_replicate():
        return tensor
    try:
        ranks.meet("read a number from shards")
    except StateError as error:
        raise StateError(
            "a norm, a sum or the like of a sharded weight needs every rank. Call .item() on all "
            f"of them, and log it on one. Here, {error}"
        ) from None
    with torch.no_grad():
        return tensor.redistribute(placements=[Replicate()])
