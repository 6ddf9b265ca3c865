"""What is known of a released component's tensors, and the hooks that guard it meanwhile."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch

from placement.errors import StateError
from placement.runtime.libraries import torch_private
from placement.runtime.loading.recipes import Recipe
from placement.runtime.memory.host import Fingerprint
from placement.runtime.memory.spans import Layout, Span
from placement.runtime.modules.hooks import HookSet
from placement.runtime.modules.inventory import ComponentInventory


@attrs.define(eq=False)
class ReleasedSpan:
    """How to refill one span. It is made before the release, and `gone` says if that is done."""

    span: Span
    recipe: Recipe
    leaf: torch.Tensor
    """The member whose value covers the whole span."""
    layout: Layout
    fingerprint: Fingerprint | None
    """`None` if it has never been loaded."""
    gone: bool = False
    stamp: object = None
    """That of the files which were last seen to give the fingerprint."""


class ReleaseGuard(HookSet):
    """Keeps the records of a component's released spans, and refuses to run while any is gone.

    The records live here, on the module's hooks, so that any Placer can refill it.
    """

    def __init__(self, component: ComponentInventory, records: Iterable[ReleasedSpan]) -> None:
        super().__init__()
        self.records = list(records)
        self.lets_run = False
        """Whether the component may run as it is, and read what it lacks as it goes."""
        self._name = component.name

    def open(self, component: ComponentInventory) -> None:
        component.hook_sets.add(self)
        emptied = {id(tensor) for record in self.records for tensor, _ in record.span.members}
        holders = [ref.holder for ref in component.refs if id(ref.tensor) in emptied]
        for module in dict.fromkeys([*component.roots, *holders]):
            self.hook(module, self._refuse)

    def is_of(self, component: ComponentInventory) -> bool:
        """One that shares a layer with it finds this guard too."""
        return bool(self._modules) and self._modules[0]() in component.modules

    def stand_aside(self, component: ComponentInventory) -> None:
        """A streamer brings what is gone. The hooks on the roots stay, for the set to be found."""
        self.lets_run = True
        for module in set(component.modules).difference([self._modules[0](), *component.roots]):
            torch_private.remove_hooks(module, lambda hook: getattr(hook, "owner", None) is self)

    @property
    def is_empty(self) -> bool:
        return not any(record.gone for record in self.records)

    def _refuse(self, *_: Any) -> None:
        if not (self.lets_run or self.is_empty):
            raise StateError(
                f"{self._name!r} is released, and cannot run. Call it in a phase that puts it "
                "on a device, such as `with placer.phase('sample'):`. If the training loop needs "
                "it, turn off the flag that caches its results. If no phase runs it, name it in "
                "the plan's `roles` or `phases`. After placer.close(), move it with .to(device)."
            )


def released_tensors(components: Iterable[ComponentInventory]) -> dict[int, ReleasedSpan]:
    """The record of each tensor that is released now, by the tensor's id."""
    found = {}
    for component in components:
        for guard in ReleaseGuard.all_among(component.hook_sets):
            for record in guard.records:
                # A value that was assigned since the release is the weight now.
                if record.gone and not record.leaf.numel():
                    found.update({id(tensor): record for tensor, _ in record.span.members})
    return found


def add_guards(components: Iterable[ComponentInventory], records: Sequence[ReleasedSpan]) -> None:
    """Guard every component that is about to lose one of these spans."""
    by_tensor = {id(tensor): record for record in records for tensor, _ in record.span.members}
    for component in components:
        own = [by_tensor[key] for ref in component.refs if (key := id(ref.tensor)) in by_tensor]
        if own:
            ReleaseGuard(component, dict.fromkeys(own)).open(component)


@contextlib.contextmanager
def letting_run(component: ComponentInventory) -> Iterator[None]:
    """For a `prepare` that gets its component unread. Each weight is read for its use."""
    guards = ReleaseGuard.all_among(component.hook_sets)
    try:
        for guard in guards:
            guard.lets_run = True
        yield
    finally:
        for guard in guards:
            guard.lets_run = False


def update_guards(component: ComponentInventory, is_streamed: bool) -> None:
    """Close the guards that lack nothing. A layer that was replaced meanwhile is not missed."""
    gone = released_tensors([component])
    is_whole = not any(id(ref.tensor) in gone for ref in component.refs)
    for guard in ReleaseGuard.all_among(component.hook_sets):
        if not guard.is_of(component):
            continue
        if is_whole or guard.is_empty:
            guard.close()
        elif is_streamed:
            guard.stand_aside(component)
        else:
            guard.lets_run = False
