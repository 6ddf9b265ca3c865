"""Transitions: take the inventory, compare it with a target, and move all or nothing."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from placement.errors import first_line
from placement.policy.state import State
from placement.runtime.libraries import wrappers
from placement.runtime.loading.refill import Refill
from placement.runtime.loading.released import (
    ReleasedSpan,
    add_guards,
    released_tensors,
    remove_idle_guards,
)
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.memory.devices import CPU, RELEASED_DEVICE
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.spans import Span
from placement.runtime.modules.components import modules_in
from placement.runtime.modules.inventory import Inventory, scan
from placement.runtime.modules.optimizers import TrackedOptimizers
from placement.runtime.offload.selection import select_streamed
from placement.runtime.offload.streamer import Selection, Streamer
from placement.runtime.transition import target as targets
from placement.runtime.transition.ddp import SyncedParameters
from placement.runtime.transition.diff import Move, compare, misplaced
from placement.runtime.transition.hook_diff import rewire
from placement.runtime.transition.mover import Mover
from placement.runtime.transition.snapshot import Snapshot
from placement.runtime.transition.target import Target

TargetBuilder = Callable[[Inventory], Target]


@contextlib.contextmanager
def plain_mode() -> Iterator[None]:
    """Tensors made under `inference_mode` would break the next training step."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Engine:
    def __init__(
        self,
        components: Mapping[str, Any],
        accelerator: torch.device,
        verifier: ReleaseVerifier,
        is_external: Callable[[str], bool],
        unprepared: Collection[str],
    ) -> None:
        self.components = components
        self.accelerator = accelerator
        self.host = HostMemory()
        self.attached = TrackedOptimizers(self.host)
        self.intent: Mapping[str, State] = {}
        self.label = "start"
        self._verifier = verifier
        self._is_external = is_external
        self._unprepared = unprepared
        self._mover = Mover(self.host)
        self._synced = SyncedParameters()
        self._pending_rollback: Snapshot | None = None

    def inventory(self) -> Inventory:
        components = {name: scan(name, modules_in(item)) for name, item in self.components.items()}
        released = released_tensors(components.values())
        return Inventory(components, self.attached.scan(), released)

    def save(self) -> Snapshot:
        return self._snapshot(self.inventory())

    def aim_at(self, saved: Snapshot) -> TargetBuilder:
        return lambda inventory: saved.target(inventory, self._is_external)

    def run(
        self, aim: TargetBuilder, label: str, on_error: Callable[[BaseException], None]
    ) -> None:
        """`on_error` sees a failure before it is rolled back."""
        with plain_mode():
            inventory = self._at_rest()
            target = aim(inventory)
            if self._pending_rollback:
                target.fill_from(self.aim_at(self._pending_rollback)(inventory))
            self._synced.note(inventory, self.intent)
            work = self._prepare(inventory, target)
            if work is None:
                self.intent, self.label, self._pending_rollback = target.intent, label, None
                return
            before = self._snapshot(inventory)
            try:
                work()
                self.intent, self.label, self._pending_rollback = target.intent, label, None
            except BaseException as error:
                del work, inventory
                self.roll_back(before, error, on_error)
                raise

    def roll_back(
        self, before: Snapshot, error: BaseException, on_error: Callable[[BaseException], None]
    ) -> None:
        self.intent, self.label, self._pending_rollback = before.intent, before.label, before
        try:
            self._mover.settle()
            on_error(error)
            # The frames of the failed move hold device memory that the way back may need.
            traceback.clear_frames(error.__traceback__)
            inventory = self._at_rest()
            if work := self._prepare(inventory, self.aim_at(before)(inventory)):
                work()
            self._pending_rollback = None
        except BaseException as second:
            self._mover.settle()
            error.add_note(
                f"Putting things back failed too ({first_line(second)}). No value is lost. "
                f"Misplaced: {self._describe_misplaced(before)}. The next transition mends it."
            )

    def complete(self, inventory: Inventory, target: Target) -> dict[str, Selection]:
        """Add what follows from a target: streamed weights, synced ones and what is attached."""
        selections = {}
        for name, component in inventory.components.items():
            running = targets.current_stream(component)
            stream = target.streams.setdefault(name, running)
            if home := stream or running:
                # Streamed weights count as on the device, so that is where "stays" leaves them.
                for ref in component.refs if home.device not in (CPU, RELEASED_DEVICE) else ():
                    target.places.setdefault(id(ref.tensor), home.device)
            if stream and stream.device not in (CPU, RELEASED_DEVICE):
                targets.refuse_managed(component)
                selection = select_streamed(inventory, component, stream.blocks, target.learns)
                selections[name] = selection
                target.places.update({id(t): CPU for _, tensors in selection for t in tensors})
        self._synced.keep(inventory, target)
        targets.place_attached(inventory, target, self.accelerator)
        return selections

    def _snapshot(self, inventory: Inventory) -> Snapshot:
        return self._pending_rollback or Snapshot.take(
            inventory, self.intent, self.label, self._unprepared
        )

    def _at_rest(self) -> Inventory:
        inventory = self.inventory()
        for component in inventory.components.values():
            if streamer := Streamer.among(component.hook_sets):
                streamer.rest()
            # Memoised tables hold device memory, and may have been made under inference mode.
            for clear in component.memos:
                clear()
            if component.manager:
                wrappers.reshard(component.modules)
        # Autocast's cached casts hold device memory too, and lose their graph under `no_grad`.
        torch.clear_autocast_cache()
        sharded = any(component.manager for component in inventory.components.values())
        return self.inventory() if sharded else inventory

    def _prepare(self, inventory: Inventory, target: Target) -> Callable[[], None] | None:
        """Validate a transition, and return what carries it out, if anything is to be done."""
        selections = self.complete(inventory, target)
        packed = {id(t) for chosen in selections.values() for _, ts in chosen for t in ts}
        changes = compare(inventory, target, packed, self.host)
        closing, opening = rewire(inventory, target, selections, changes, self.host)
        if not (changes or closing or opening or self._pending_rollback):
            return None
        released_spans = self._verify_releases(changes.moves)
        leaving = list(released_spans.values())
        empty = [move.span for move in changes.moves if move.source == RELEASED_DEVICE]
        returning = {span: inventory.released[id(span.first)] for span in empty}
        refill = Refill(list(returning.values()))

        def work() -> None:
            for hook_set in closing:
                hook_set.close()
            closing.clear()
            add_guards(inventory.components.values(), leaving)
            with refill:
                self._mover.run(changes, released_spans | returning, refill)
            for component in inventory.components.values():
                remove_idle_guards(component)
            for open_hooks in opening:
                open_hooks()

        return work

    def _verify_releases(self, moves: list[Move]) -> dict[Span, ReleasedSpan]:
        """A record for each span that can go. The other releases become moves to the host."""
        released_spans: dict[Span, ReleasedSpan] = {}
        leaving = [move for move in moves if move.place == RELEASED_DEVICE]
        for component in dict.fromkeys(move.component for move in leaving):
            own = [move.span for move in leaving if move.component is component]
            found = self._verifier.verify(component, own)
            released_spans.update({released_span.span: released_span for released_span in found})
        for move in leaving:
            if move.span not in released_spans:
                move.place = CPU
        return released_spans

    def _describe_misplaced(self, saved: Snapshot) -> str:
        inventory = self.inventory()
        target = self.aim_at(saved)(inventory)
        self.complete(inventory, target)
        found = [
            f"{len(wrong)} tensors of {component.name!r}, such as {component.path(wrong[0])}"
            for component in inventory.everything()
            if (wrong := misplaced(inventory, component, target))
        ]
        return "; ".join(found) or "no tensor"
