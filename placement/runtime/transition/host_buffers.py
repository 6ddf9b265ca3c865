"""Which kind of host buffer each span gets, and with which others it shares arenas."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from placement.runtime.memory.host import HostMemory
from placement.runtime.transition.diff import Move


class _ArenaGroup(NamedTuple):
    """What lives and dies together shares arenas, so that no arena outlives its use."""

    is_loose: bool
    is_streamed: bool
    component: str
    is_frozen: bool


def with_host_buffers(moves: list[Move], host: HostMemory) -> Iterator[tuple[Move, torch.Tensor]]:
    """Each move with a new buffer. That is allocated only when it is asked for."""
    groups: dict[_ArenaGroup, list[Move]] = {}
    for move in moves:
        group = _ArenaGroup(move.loose, move.streamed, move.component.name, move.frozen)
        groups.setdefault(group, []).append(move)
    for group, members in groups.items():
        sizes = [move.span.nbytes for move in members]
        if group.is_loose:
            yield from zip(members, map(host.loose, sizes), strict=True)
        else:
            yield from zip(members, host.reserve(sizes, group.is_streamed), strict=True)
