"""The one place where a transition moves tensors and flips switches."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.profiler import record_function

from placement.plan.state import Place
from placement.runtime.libraries import huggingface
from placement.runtime.loading.refill import Refill
from placement.runtime.loading.released import ReleasedSpan
from placement.runtime.memory import devices
from placement.runtime.memory.devices import CPU, is_accelerator
from placement.runtime.memory.fingerprint import AMPLE_ROOM, FingerprintBatch, fingerprints
from placement.runtime.memory.host import Copy, HostMemory, is_unshared
from placement.runtime.memory.spans import Span, has_bytes, rebind, relabel
from placement.runtime.memory.transfers import CopyBatch
from placement.runtime.transition.diff import Diff, Move
from placement.units import format_size

_WORTH_MAKING_ROOM = 8 * AMPLE_ROOM


class _Rebinding(NamedTuple):
    """New contents for each tensor of one span. Carrying it out twice does no harm."""

    contents: list[tuple[torch.Tensor, torch.Tensor]]
    record: ReleasedSpan | None = None
    """Its record, if the span is being released or refilled."""
    is_gone: bool = False


class _Arrivals(NamedTuple):
    """What some uploads leave to be done once their fingerprints have been read."""

    unchecked: dict[Span, torch.Tensor]
    """The buffers of refills, which their spans get only after the check."""
    left_on_host: dict[Span, torch.Tensor]
    """The host's buffers that are worth keeping."""


class Mover:
    """Carries out a diff: it frees first, and then fills, so that memory has no spike.

    Whatever line an error or Ctrl-C stops it at, `finish_moves` leaves every span whole at one end
    of its move. For that, a span's rebinding is written down before it begins. Undoing a transition
    is then just another diff.
    """

    def __init__(self, host: HostMemory) -> None:
        self._host = host
        self._copies = CopyBatch()
        self._rebinding: _Rebinding | None = None
        self.traffic: Counter[str] = Counter()
        """The bytes of the last run, by what happened to them."""

    def run(self, diff: Diff, leaving: Mapping[Span, ReleasedSpan], refill: Refill) -> None:
        """`leaving` has a record for each span that is to be released."""
        self.traffic = Counter()
        sources = {move.source for move in diff.moves if is_accelerator(move.source)}
        ceiling = {device: devices.requested(device) for device in sources}
        self._release([move for move in diff.moves if move.place == Place.RELEASED], leaving)
        if diff.unpinned is not None:
            self._unpin(diff.unpinned)
        if parked := [move for move in diff.moves if move.place == CPU]:
            with record_function("placement.download"):
                self._park(parked, refill, ceiling)
        for device in sources:
            devices.trim_cache(device)
        if loaded := [move for move in diff.moves if is_accelerator(move.place)]:
            with record_function("placement.upload"):
                self._load(loaded, refill)
        self.finish_moves()
        _fix_up_tensors(diff)
        _flip_switches(diff)

    def summary(self) -> str:
        parts = [f"{format_size(size)} {what}" for what, size in self.traffic.items() if size]
        return ", ".join(parts) or "nothing moved"

    def finish_moves(self) -> None:
        """Finish the span that was being rebound, and wait for every copy."""
        self._finish_rebinding()
        self._copies.wait()

    def _rebind(self, rebinding: _Rebinding) -> None:
        self._rebinding = rebinding
        self._finish_rebinding()

    def _finish_rebinding(self) -> None:
        if self._rebinding is None:
            return
        for tensor, data in self._rebinding.contents:
            rebind(tensor, data)
        if self._rebinding.record is not None:
            self._rebinding.record.gone = self._rebinding.is_gone
        self._rebinding = None

    def _release(self, moves: list[Move], leaving: Mapping[Span, ReleasedSpan]) -> None:
        for move in moves:
            empty = [(t, torch.empty(0, dtype=t.dtype, device=CPU)) for t, _ in move.span.members]
            self._rebind(_Rebinding(empty, leaving[move.span], is_gone=True))
            self.traffic["released"] += move.span.nbytes
        if moves:
            self._host.pinned.give_back()

    def _copy(self, move: Move, buffer: torch.Tensor) -> None:
        self._copies.copy(buffer, move.span.bytes())
        self._rebind(_Rebinding(move.span.views(buffer)))
        if is_accelerator(move.place):
            self.traffic["uploaded"] += move.span.nbytes
        elif is_accelerator(move.source):
            self.traffic["downloaded"] += move.span.nbytes

    def _repack(self, span: Span, buffer: torch.Tensor) -> None:
        """Move a span that is on the host to another buffer there."""
        self._copies.wait()
        self._rebind(_Rebinding(span.views(buffer.copy_(span.bytes()))))

    def _finish_refill(self, span: Span, buffer: torch.Tensor, refill: Refill) -> None:
        self._rebind(_Rebinding(span.views(buffer), refill.records[span]))
        self.traffic["read"] += span.nbytes

    def _unpin(self, spans: list[Span]) -> None:
        """Empty the pinned arenas that streamed weights need the room of."""
        self._host.unpin_copies()
        for span in spans:
            if self._host.gives_way(span.first):
                self._repack(span, self._host.loose(span.nbytes))

    # To the host.

    def _park(self, moves: list[Move], refill: Refill, ceiling: Mapping[torch.device, int]) -> None:
        """`ceiling` is what each device held when the transition began."""
        kept = self._kept_copies(moves)
        refills = [move for move in moves if move.source == Place.RELEASED]
        plain = [move for move in moves if move not in kept and move.source != Place.RELEASED]
        ready = self._host.is_ready_to_stream
        repacks = [move for move in kept if move.streamed and not ready(kept[move].buffer)]
        streamed = sum(move.span.nbytes for move in (*plain, *repacks, *refills) if move.streamed)
        with self._host.keeping_room_for_streaming(streamed):
            # Evictions go first. They make room for fingerprints, and for quantising on the device.
            for move, buffer in with_host_buffers(plain, self._host):
                self._copy(move, buffer)
            self._return_to_copies(kept, ceiling)
            del kept
            for move, buffer in with_host_buffers(repacks, self._host):
                self._repack(move.span, buffer)
            for move, buffer in with_host_buffers(refills, self._host):
                refill.fill(move.span, buffer)
                # A block for streaming is taken on the same trust as one that stays on disk.
                is_trusted = move.streamed and refill.is_unchanged(refill.records[move.span])
                if refill.needs_check(move.span) and not is_trusted:
                    refill.check(move.span, fingerprints([buffer])[0])
                self._finish_refill(move.span, buffer, refill)

    def _kept_copies(self, moves: list[Move]) -> dict[Move, Copy]:
        evictions = [move for move in moves if is_accelerator(move.source) and not move.loose]
        return {move: copy for move in evictions if (copy := self._host.copy_of(move.span))}

    def _return_to_copies(
        self, kept: dict[Move, Copy], ceiling: Mapping[torch.device, int]
    ) -> None:
        """Nothing comes down of a weight that still has the fingerprint that it went up with.

        Without room for the scratch there is no proof, and the weights are copied instead.
        """

        def room() -> int:
            return min(most - devices.requested(device) for device, most in ceiling.items())

        batches = [list(kept)] if kept else []
        if kept and room() < AMPLE_ROOM:
            batches = _room_makers_and_rest(list(kept))
        for moves in filter(None, batches):
            batch = FingerprintBatch[Move](self._copies, self._host)
            batch.add_if_room({move: move.span.bytes() for move in moves}, room())
            found = batch.read()
            for move in moves:
                copy = kept[move]
                if move in found and found[move] == copy.fingerprint:
                    self._rebind(_Rebinding(move.span.views(copy.buffer)))
                    self.traffic["already on the host"] += move.span.nbytes
                else:
                    copy.fingerprint = None
                    self._copy(move, copy.buffer)

    # To a device.

    def _load(self, moves: list[Move], refill: Refill) -> None:
        """Move spans to their devices, check the refills, and keep the host's copies."""
        # What leaves another device goes first, and makes room there.
        moves = sorted(moves, key=lambda move: not is_accelerator(move.source))
        last, first = (part[::-1] for part in _room_makers_and_rest(moves[::-1]))
        one_device = len({move.place for move in moves}) == 1
        room = sum(move.span.nbytes for move in last) if one_device else 0
        batch = FingerprintBatch[Span](self._copies, self._host)
        arrivals = [self._upload(first, refill, batch, room), self._upload(last, refill, batch, 0)]
        self.finish_moves()
        found = batch.read()
        for unchecked, _ in arrivals:
            for span, buffer in unchecked.items():
                if span not in found:  # The device had no room for the scratch.
                    found[span] = fingerprints([buffer.cpu()])[0]
                    self.traffic["downloaded"] += span.nbytes
                refill.check(span, found[span])
                self._finish_refill(span, buffer, refill)
        for _, left_on_host in arrivals:
            for span, buffer in left_on_host.items():
                # A buffer that the caller still views is theirs to read or overwrite.
                if is_unshared(buffer):
                    self._host.copies[span.first.untyped_storage()] = Copy(buffer, found.get(span))

    def _upload(
        self, moves: list[Move], refill: Refill, batch: FingerprintBatch[Span], room: int
    ) -> _Arrivals:
        """Queue the copies, and then the fingerprints that will be needed."""
        arrivals = _Arrivals({}, {})
        for move in moves:
            span = move.span
            buffer = torch.empty(span.nbytes, dtype=torch.uint8, device=move.place)
            if move.source == Place.RELEASED:
                refill.fill(span, buffer)
                if refill.needs_check(span):
                    arrivals.unchecked[span] = buffer
                else:
                    self._finish_refill(span, buffer, refill)
                continue
            if move.source == CPU and move.frozen and self._is_own_buffer(span):
                arrivals.left_on_host[span] = span.bytes()
            elif move.source != CPU and (copy := self._host.copy_of(span)):
                self._host.copies[buffer.untyped_storage()] = copy
            self._copy(move, buffer)
        batch.add_if_room({span: span.bytes() for span in arrivals.left_on_host}, room)
        batch.add_if_room(arrivals.unchecked, room)
        return arrivals

    def _is_own_buffer(self, span: Span) -> bool:
        is_whole = span.nbytes == span.first.untyped_storage().nbytes()
        return is_whole and self._host.owns(span.first)


def _room_makers_and_rest(moves: list[Move]) -> list[list[Move]]:
    """Split off the first moves, whose bytes are ample room for fingerprints of the rest.

    A transition may not raise its peak by more than 4 MiB, in which a large model's fingerprints
    take as long as its download. So these spans leave first, or arrive last.
    """
    ends = list(itertools.accumulate(move.span.nbytes for move in moves))
    if not ends or ends[-1] < _WORTH_MAKING_ROOM:
        return [moves, []]
    count = bisect.bisect_left(ends, AMPLE_ROOM) + 1
    return [moves[:count], moves[count:]]


def _fix_up_tensors(diff: Diff) -> None:
    for tensor, place in diff.labels:
        relabel(tensor, place)
    for move in diff.moves:
        gradient, parameter = move.ref.tensor, move.ref.owner
        # A gradient that was a view is a new tensor now, which its parameter must be given.
        is_gradient = move.ref.kind == "gradient" and move.ref.key.endswith(".grad")  # No payload.
        if is_gradient and parameter is not None and parameter.grad is not gradient:
            parameter.grad = gradient if parameter.shape == gradient.shape else None
    for tensor in diff.renewals:
        if tensor.is_inference() and has_bytes(tensor):
            rebind(tensor, tensor.detach().clone())


def _flip_switches(diff: Diff) -> None:
    for tensor, learns in diff.learns:
        tensor.requires_grad = learns
    for module, training in diff.modes:
        module.training = training
    for module, _ in diff.modes:
        huggingface.match_kernels_to_mode(module)


class _ArenaGroup(NamedTuple):
    """What lives and dies together shares arenas, so that no arena outlives its use."""

    is_loose: bool
    is_streamed: bool
    component: str
    is_frozen: bool


def with_host_buffers(moves: list[Move], host: HostMemory) -> Iterator[tuple[Move, torch.Tensor]]:
    """Each move with a new buffer. That is allocated only when it is asked for."""
    groups: dict[_ArenaGroup, list[Move]] = {}
    for move in moves:
        group = _ArenaGroup(move.loose, move.streamed, move.component.name, move.frozen)
        groups.setdefault(group, []).append(move)
    for group, members in groups.items():
        sizes = [move.span.nbytes for move in members]
        if group.is_loose:
            yield from zip(members, map(host.loose, sizes), strict=True)
        else:
            yield from zip(members, host.reserve(sizes, group.is_streamed), strict=True)
