"""What is known of a released component's tensors, and the hooks that guard it meanwhile."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.loading.recipes import Recipe
from placement.runtime.memory.fingerprint import Fingerprint
from placement.runtime.memory.spans import Layout, Span
from placement.runtime.modules.hooks import Attachment
from placement.runtime.modules.inventory import Holdings


@attrs.define(eq=False)
class Absence:
    """How to refill one span."""

    span: Span
    recipe: Recipe
    leaf: torch.Tensor
    """The member whose value covers the whole span."""
    layout: Layout
    fingerprint: Fingerprint | None
    """`None` if it has never been loaded."""
    gone: bool = False


class Vault(Attachment):
    """An emptied module would fail obscurely in forward, and silently save empty tensors."""

    def __init__(self, holdings: Holdings, absences: Iterable[Absence]) -> None:
        super().__init__()
        self.absences = list(absences)
        self._name = holdings.name
        holdings.attachments.add(self)

    def guard(self, holdings: Holdings) -> None:
        emptied = {id(tensor) for absence in self.absences for tensor, _ in absence.span.members}
        holders = [held.holder for held in holdings.held if id(held.tensor) in emptied]
        module: nn.Module
        for module in dict.fromkeys([*holdings.roots, *holders]):
            self.hook(module, self._refuse)
            self._handles.append(module.register_state_dict_pre_hook(self._refuse))
            self._handles.append(module.register_load_state_dict_pre_hook(self._refuse))

    @property
    def is_empty(self) -> bool:
        return not any(absence.gone for absence in self.absences)

    def _refuse(self, *_: Any) -> None:
        if not self.is_empty:
            raise StateError(
                f"{self._name!r} is released, and has no weights. Use it in a phase that puts it "
                "on a device, such as `with placer.phase('sample'):`."
            )


def absent_tensors(components: Iterable[Holdings]) -> dict[int, Absence]:
    return {
        id(tensor): absence
        for holdings in components
        for vault in holdings.attachments
        if isinstance(vault, Vault)
        for absence in vault.absences
        # A value that was assigned since the release is the weight now.
        if absence.gone and not absence.leaf.numel()
        for tensor, _ in absence.span.members
    }


def guard(components: Iterable[Holdings], absences: Sequence[Absence]) -> None:
    """Guard every component that is about to lose one of these spans."""
    by_tensor = {id(tensor): absence for absence in absences for tensor, _ in absence.span.members}
    for holdings in components if absences else ():
        own = [by_tensor[key] for held in holdings.held if (key := id(held.tensor)) in by_tensor]
        if own:
            Vault(holdings, dict.fromkeys(own)).guard(holdings)


def remove_idle_guards(holdings: Holdings) -> None:
    """Close the vaults that lack nothing. A layer that was replaced meanwhile is not missed."""
    is_whole = absent_tensors([holdings]).keys().isdisjoint(holdings.ids)
    for vault in holdings.attachments:
        if isinstance(vault, Vault) and (is_whole or vault.is_empty):
            vault.close()
