"""The work of one transition, checked in full before any of it is done."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator

import attrs

from placement.log import logger
from placement.plan.state import Place
from placement.runtime.loading.refill import Refill
from placement.runtime.loading.released import ReleasedSpan, add_guards, update_guards
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.pinning import make_contexts
from placement.runtime.memory.spans import Span
from placement.runtime.modules.inventory import Inventory
from placement.runtime.offload.base import OffloadHooks
from placement.runtime.transition import away_marks
from placement.runtime.transition.diff import Move, compare
from placement.runtime.transition.hook_diff import compare_hooks
from placement.runtime.transition.mover import Mover
from placement.runtime.transition.target import Target
from placement.units import format_size


class Transition:
    """What separates an inventory from a target. It is false if they agree.

    Building it changes nothing, and raises every error that can be known beforehand: it proves the
    releases, and opens the checkpoints of the refills. It can be carried out once.
    """

    def __init__(
        self, inventory: Inventory, target: Target, host: HostMemory, verifier: ReleaseVerifier
    ) -> None:
        self._components = list(inventory.components.values())
        self._host, self._accelerator = host, target.accelerator
        self._on_disk = target.on_disk
        self._diff = compare(inventory, target, host)
        self._hooks = compare_hooks(inventory, target, self._diff)
        self._leaving = _verify_releases(self._diff.moves, verifier, host)
        self._diff.moves = list(self._keeping_the_unproved(target))
        returning = [move.span for move in self._diff.moves if move.source == Place.RELEASED]
        self._refill = Refill([inventory.released[id(span.first)] for span in returning], host)

    def __bool__(self) -> bool:
        return bool(self._diff or self._hooks)

    def _keeping_the_unproved(self, target: Target) -> Iterator[Move]:
        for move in self._diff.moves:
            if move.place != Place.RELEASED or move.span in self._leaving:
                yield move
                continue
            place = target.if_unproved.get(id(move.span.first), CPU)
            if place == CPU or place != move.source:
                yield attrs.evolve(move, place=place)

    def carry_out(self, mover: Mover) -> None:
        if logger.isEnabledFor(logging.DEBUG):
            self._log_decisions()
        away_marks.lift(self._components)
        # Closed hooks refer to the host's weights, so each is let go of before those move.
        while self._hooks.closing:
            self._hooks.closing.pop().close()
        add_guards(self._components, list(self._leaving.values()))
        make_contexts({move.place for move in self._diff.moves})
        make_contexts({offload.settings.home for _, _, offload in self._hooks.opening})
        with self._refill:
            mover.run(self._diff, self._leaving, self._refill)
        self._host.pinned.give_back()
        for component in self._components:
            is_on_disk = any(id(ref.tensor) in self._on_disk for ref in component.refs)
            update_guards(component, is_streamed=is_on_disk)
        for component, kind, offload in self._hooks.opening:
            kind(component, offload.settings, offload.selection, self._host).open(component)
        # New hooks may take over from the closed ones. Whoever reads the inventory next must not.
        for component in self._components:
            offloads = [hooks for hooks in component.hook_sets if isinstance(hooks, OffloadHooks)]
            component.hook_sets.difference_update(h for h in offloads if not h.is_open)
        away_marks.put_on(self._components, self._accelerator)

    def _log_decisions(self) -> None:
        sizes: Counter[tuple[str, str, str]] = Counter()
        for move in self._diff.moves:
            ends = str(move.source), str(move.place)
            sizes[move.component.name, *ends] += move.span.nbytes
        for (name, source, place), size in sizes.items():
            logger.debug("%r: %s go from %s to %s", name, format_size(size), source, place)
        learns = {id(tensor): value for tensor, value in self._diff.learns}
        modes = {id(module): value for module, value in self._diff.modes}
        for component in self._components:
            flipped = Counter(learns.get(id(ref.tensor)) for ref in component.parameters)
            switched = Counter(modes.get(id(module)) for module in component.modules)
            for count, what in (
                (flipped[True], "parameters start to learn"),
                (flipped[False], "parameters are frozen"),
                (switched[True], "modules go into train mode"),
                (switched[False], "modules go into eval mode"),
            ):
                if count:
                    logger.debug("%r: %d %s", component.name, count, what)


def _verify_releases(
    moves: list[Move], verifier: ReleaseVerifier, host: HostMemory
) -> dict[Span, ReleasedSpan]:
    """A record for each span that is to be released and that its loader gives back."""
    leaving = [move for move in moves if move.place == Place.RELEASED]
    records = {}
    for component in dict.fromkeys(move.component for move in leaving):
        spans = [move.span for move in leaving if move.component is component]
        records.update({found.span: found for found in verifier.verify(component, spans, host)})
    return records
