"""What every kind of offload has in common, so that a transition can treat them alike."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

import attrs
import torch
from torch import nn

from placement.plan.state import State
from placement.runtime.memory.devices import Location
from placement.runtime.memory.host import HostMemory
from placement.runtime.modules.hooks import HookSet
from placement.runtime.modules.inventory import ComponentInventory, Inventory

Selection = Sequence[tuple[nn.Module, list[torch.Tensor]]]
"""Modules, each with those of its tensors that wait on the host while it is not running."""


@attrs.frozen(kw_only=True)
class OffloadSettings:
    """What a state asks of one kind of offload. Equal settings keep the hooks that are there."""

    home: torch.device | None = None
    """For a kind that keeps weights on the host: the device that the component counts as on."""


Settings = TypeVar("Settings", bound=OffloadSettings)


class OffloadHooks(HookSet, abc.ABC, Generic[Settings]):
    """Hooks that move something off the device while one component runs.

    A transition asks each kind for its settings and its selection, puts the selected tensors on the
    host, and then opens the hooks. They serve those settings and tensors until they are closed,
    and are never opened again. A new kind is a subclass that is listed in `kinds.py`.
    """

    goes_first: ClassVar[bool] = False
    """Whether its pre-hooks must run before all others of ours. It is then put on again whenever
    anything else about its component changes."""

    def __init__(
        self,
        component: ComponentInventory,
        settings: Settings,
        selection: Selection,
        host: HostMemory,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.is_open = False
        """Whether every hook is on. Ctrl-C may have cut `open` or `close` short."""
        self._served = _identity(selection)
        self._tensors = [tensors for _, tensors in selection]
        """These are held so that no other tensor gets one of their ids."""

    @classmethod
    @abc.abstractmethod
    def settings_for(
        cls, component: ComponentInventory, state: State, place: Location | None
    ) -> Settings | None:
        """What the state asks of this kind, if anything. `place` is `None` if it stays put."""

    @classmethod
    def select(
        cls,
        inventory: Inventory,
        component: ComponentInventory,
        settings: Settings,
        learns: Mapping[int, bool],
    ) -> Selection:
        """The tensors to keep on the host, given the `requires_grad` that some are about to get."""
        return ()

    @classmethod
    def select_on_disk(
        cls,
        inventory: Inventory,
        component: ComponentInventory,
        settings: Settings,
        selection: Selection,
        learns: Mapping[int, bool],
    ) -> frozenset[int]:
        """The ids of those selected tensors that are to stay in their checkpoint instead."""
        return frozenset()

    def open(self, component: ComponentInventory) -> None:
        component.hook_sets.add(self)
        self._put_hooks_on(component)
        self.is_open = True

    @abc.abstractmethod
    def _put_hooks_on(self, component: ComponentInventory) -> None:
        """Begin with a pre-hook on a root, by which the set is found again."""

    @abc.abstractmethod
    def reset(self) -> None:
        """End any pass that is under way or that an error cut short, and free its device memory."""

    def close(self) -> None:
        self.is_open = False
        self.reset()
        super().close()

    def device_bytes(self, device: torch.device) -> int:
        """What the hooks themselves hold there, beyond the component's own tensors."""
        return 0

    def serves(self, settings: Settings, selection: Selection) -> bool:
        return self.is_open and settings == self.settings and _identity(selection) == self._served


def _identity(selection: Selection) -> list[tuple[int, set[int]]]:
    return [(id(module), {id(tensor) for tensor in tensors}) for module, tensors in selection]
