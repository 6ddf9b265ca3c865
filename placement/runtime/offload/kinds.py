"""The kinds of offload, and which of them a component has on now."""

from __future__ import annotations

from typing import Any

import torch

from placement.runtime.modules.inventory import ComponentInventory
from placement.runtime.offload.activations import ActivationOffload
from placement.runtime.offload.base import OffloadHooks
from placement.runtime.offload.streamer import Streamer

Kind = type[OffloadHooks[Any]]

KINDS: tuple[Kind, ...] = (Streamer, ActivationOffload)
"""In the order in which they are opened."""


def running(component: ComponentInventory) -> dict[Kind, OffloadHooks[Any]]:
    found = {kind: kind.among(component.hook_sets) for kind in KINDS}
    return {kind: hooks for kind, hooks in found.items() if hooks is not None}


def home_of(component: ComponentInventory) -> torch.device | None:
    """The device that a component counts as on, if some of its weights only visit it."""
    homes = [hooks.settings.home for hooks in running(component).values()]
    return next((home for home in homes if home is not None), None)
