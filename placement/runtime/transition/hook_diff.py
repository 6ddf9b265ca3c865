"""Which offload hooks a transition takes off, and which it puts on."""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs

from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.offload import kinds
from placement.runtime.offload.base import OffloadHooks
from placement.runtime.offload.kinds import KINDS, Kind
from placement.runtime.transition.diff import Diff
from placement.runtime.transition.target import Offload, Target


class Opening(NamedTuple):
    """Hooks to build once the moves are done, since they note where each tensor lies."""

    component: ComponentInventory
    kind: Kind
    offload: Offload


@attrs.define
class HookDiff:
    """What to close before the moves, and what to open after them."""

    closing: list[OffloadHooks[Any]] = attrs.field(factory=list)
    opening: list[Opening] = attrs.field(factory=list)

    def __bool__(self) -> bool:
        return bool(self.closing or self.opening)


def compare_hooks(inventory: Inventory, target: Target, diff: Diff) -> HookDiff:
    """Hooks stay on if they serve the target, and none of the tensors that they upload moves."""
    found = HookDiff()
    repacked = {move.component.name for move in diff.moves if move.streamed}
    changed = {move.component.name for move in diff.moves}
    for name, component in inventory.components.items():
        running = kinds.running(component)
        for kind in KINDS:
            hooks, wanted = running.get(kind), target.offloads.get((name, kind))
            is_repacked = wanted and wanted.selection and name in repacked
            is_overtaken = kind.goes_first and name in changed
            serves = hooks and wanted and hooks.serves(wanted.settings, wanted.selection)
            if serves and not (is_repacked or is_overtaken):
                continue
            if hooks or wanted:
                changed.add(name)
            if hooks:
                found.closing.append(hooks)
            if wanted:
                found.opening.append(Opening(component, kind, wanted))
    return found
