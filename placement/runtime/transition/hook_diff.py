"""Which streaming and offloading hooks a transition takes off, and which it puts on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from placement.runtime.memory.host import HostMemory
from placement.runtime.modules.hooks import HookSet
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.offload.activations import ActivationOffload
from placement.runtime.offload.streamer import Selection, Streamer, StreamSettings
from placement.runtime.transition.diff import Diff
from placement.runtime.transition.target import Target


def rewire(
    inventory: Inventory,
    target: Target,
    selections: Mapping[str, Selection],
    changes: Diff,
    host: HostMemory,
) -> tuple[list[HookSet], list[Callable[[], None]]]:
    """What to close before the moves, and what to open after them."""
    closing: list[HookSet] = []
    opening: list[Callable[[], None]] = []
    moving = {move.component.name for move in changes.moves if move.streamed}
    for name, component in inventory.components.items():
        streamer, stream = Streamer.among(component.hook_sets), target.streams[name]
        selection = selections.get(name)
        if not (streamer and stream and selection and streamer.serves(stream, selection)) or (
            name in moving
        ):
            closing += [streamer] if streamer else []
            if stream and selection:
                opening.append(functools.partial(_stream, component, stream, selection, host))
        offload = ActivationOffload.among(component.hook_sets)
        if offload and not target.offloads.get(name, True):
            closing.append(offload)
        elif not offload and target.offloads.get(name):
            opening.append(functools.partial(ActivationOffload().open, component))
    return closing, opening


def _stream(
    component: ComponentInventory, stream: StreamSettings, selection: Selection, host: HostMemory
) -> None:
    Streamer(stream, selection, host).open(component)
