"""Which streaming and offloading hooks a transition takes off, and which it puts on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from placement.runtime.memory.host import HostMemory
from placement.runtime.modules.hooks import Attachment
from placement.runtime.modules.inventory import Holdings, Inventory
from placement.runtime.offload.activations import ActivationOffload
from placement.runtime.offload.streamer import Selection, Stream, Streamer
from placement.runtime.transition.diff import Changes
from placement.runtime.transition.target import Target


def rewire(
    inventory: Inventory,
    target: Target,
    selections: Mapping[str, Selection],
    changes: Changes,
    host: HostMemory,
) -> tuple[list[Attachment], list[Callable[[], None]]]:
    """What to close before the moves, and what to open after them."""
    closing: list[Attachment] = []
    opening: list[Callable[[], None]] = []
    moving = {move.holdings.name for move in changes.moves if move.streamed}
    for name, holdings in inventory.components.items():
        streamer, stream = Streamer.among(holdings.attachments), target.streams[name]
        selection = selections.get(name)
        if not (streamer and stream and selection and streamer.serves(stream, selection)) or (
            name in moving
        ):
            closing += [streamer] if streamer else []
            if stream and selection:
                opening.append(functools.partial(_stream, holdings, stream, selection, host))
        offload = ActivationOffload.among(holdings.attachments)
        if offload and not target.offloads.get(name, True):
            closing.append(offload)
        elif not offload and target.offloads.get(name):
            opening.append(functools.partial(ActivationOffload().open, holdings))
    return closing, opening


def _stream(holdings: Holdings, stream: Stream, selection: Selection, host: HostMemory) -> None:
    Streamer(stream, selection, host).open(holdings)
