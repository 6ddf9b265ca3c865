"""Targets: the state that a transition ends in. Only `targeting.py` makes one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import attrs
import torch

from placement.plan.state import State
from placement.runtime.memory.devices import Location
from placement.runtime.offload.base import OffloadSettings, Selection
from placement.runtime.offload.kinds import Kind


class Offload(NamedTuple):
    """One kind of offload, as one component is to have it."""

    settings: OffloadSettings
    selection: Selection
    on_disk: frozenset[int]
    """The ids of the selected tensors that stay in their checkpoint."""


@attrs.frozen(kw_only=True)
class Target:
    """A request with all that follows from it. Nothing in it can be changed.

    Tensors and modules are keyed by id, and those that are not listed stay as they are.
    """

    intent: Mapping[str, State]
    accelerator: torch.device
    places: Mapping[int, Location]
    learns: Mapping[int, bool]
    modes: Mapping[int, bool]
    offloads: Mapping[tuple[str, Kind], Offload]
    """Every set of offload hooks that is to be on, by component and kind."""
    streamed: frozenset[int]
    """The tensors that those hooks upload from RAM, which must therefore lie in pinned arenas."""
    on_disk: frozenset[int]
    """Those that they upload from a checkpoint."""
    if_unproved: Mapping[int, Location]
    """Where a tensor goes that cannot be released after all, if that is not the host."""
