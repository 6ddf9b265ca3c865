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
from placement.runtime.modules.hooks import HookSet
from placement.runtime.modules.inventory import ComponentInventory


@attrs.define(eq=False)
class ReleasedSpan:
    """How to refill one span."""

    span: Span
    recipe: Recipe
    leaf: torch.Tensor
    """The member whose value covers the whole span."""
    layout: Layout
    fingerprint: Fingerprint | None
    """`None` if it has never been loaded."""
    gone: bool = False


class ReleaseGuard(HookSet):
    """An emptied module would fail obscurely in forward, and silently save empty tensors."""

    def __init__(
        self, component: ComponentInventory, released_spans: Iterable[ReleasedSpan]
    ) -> None:
        super().__init__()
        self.released_spans = list(released_spans)
        self._name = component.name
        component.hook_sets.add(self)

    def open(self, component: ComponentInventory) -> None:
        emptied = {
            id(tensor)
            for released_span in self.released_spans
            for tensor, _ in released_span.span.members
        }
        holders = [ref.holder for ref in component.refs if id(ref.tensor) in emptied]
        module: nn.Module
        for module in dict.fromkeys([*component.roots, *holders]):
            self.hook(module, self._refuse)
            self._handles.append(module.register_state_dict_pre_hook(self._refuse))
            self._handles.append(module.register_load_state_dict_pre_hook(self._refuse))

    @property
    def is_empty(self) -> bool:
        return not any(released_span.gone for released_span in self.released_spans)

    def _refuse(self, *_: Any) -> None:
        if not self.is_empty:
            raise StateError(
                f"{self._name!r} is released, and has no weights. Use it in a phase that puts it "
                "on a device, such as `with placer.phase('sample'):`."
            )


def released_tensors(components: Iterable[ComponentInventory]) -> dict[int, ReleasedSpan]:
    return {
        id(tensor): released_span
        for component in components
        for guard in component.hook_sets
        if isinstance(guard, ReleaseGuard)
        for released_span in guard.released_spans
        # A value that was assigned since the release is the weight now.
        if released_span.gone and not released_span.leaf.numel()
        for tensor, _ in released_span.span.members
    }


def add_guards(
    components: Iterable[ComponentInventory], released_spans: Sequence[ReleasedSpan]
) -> None:
    """Guard every component that is about to lose one of these spans."""
    by_tensor = {
        id(tensor): released_span
        for released_span in released_spans
        for tensor, _ in released_span.span.members
    }
    for component in components if released_spans else ():
        own = [by_tensor[key] for ref in component.refs if (key := id(ref.tensor)) in by_tensor]
        if own:
            ReleaseGuard(component, dict.fromkeys(own)).open(component)


def remove_idle_guards(component: ComponentInventory) -> None:
    """Close the vaults that lack nothing. A layer that was replaced meanwhile is not missed."""
    is_whole = released_tensors([component]).keys().isdisjoint(component.ids)
    for guard in component.hook_sets:
        if isinstance(guard, ReleaseGuard) and (is_whole or guard.is_empty):
            guard.close()
