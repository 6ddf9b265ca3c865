"""The one place where a transition moves tensors and flips switches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.profiler import record_function

from placement.runtime.libraries import huggingface, subclasses, torch_private
from placement.runtime.loading.refill import Refill
from placement.runtime.loading.released import ReleasedSpan
from placement.runtime.memory import devices
from placement.runtime.memory.devices import CPU, RELEASED_DEVICE, is_accelerator
from placement.runtime.memory.fingerprint import Fingerprint, fingerprints_if_room
from placement.runtime.memory.host import Copy, HostMemory, is_unshared, return_pinned_memory
from placement.runtime.memory.spans import Span, has_bytes, rebind
from placement.runtime.memory.transfers import CopyBatch
from placement.runtime.modules.inventory import GRADIENT
from placement.runtime.transition.diff import Diff, Move


class _Rebinding(NamedTuple):
    """New contents for each tensor of one span. Carrying it out twice does no harm."""

    contents: list[tuple[torch.Tensor, torch.Tensor]]
    record: ReleasedSpan | None = None
    """Its record, if the span is being released or refilled."""
    is_gone: bool = False


class _ArenaGroup(NamedTuple):
    """What lives and dies together shares arenas, so that no arena outlives its use."""

    is_loose: bool
    component: str
    is_frozen: bool
    is_refill: bool


class Mover:
    """Carries out a diff: it frees first, and then fills, so that memory has no spike.

    Whatever line an error or Ctrl-C stops it at, `settle` leaves every span whole at one end of its
    move. For that, a span's rebinding is written down before it begins. Undoing a transition is
    then just another diff.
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
        self._release([move for move in diff.moves if move.place == RELEASED_DEVICE], leaving)
        self._park([move for move in diff.moves if move.place == CPU], refill)
        for device in {move.source for move in diff.moves if is_accelerator(move.source)}:
            devices.trim_cache(device)
        uploaded = self._load([move for move in diff.moves if is_accelerator(move.place)], refill)
        _mend_tensors(diff)
        _flip_switches(diff)
        self._keep_copies(uploaded)

    def settle(self) -> None:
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
            return_pinned_memory()

    def _refill(self, span: Span, buffer: torch.Tensor, refill: Refill) -> None:
        record = refill.fill(span, buffer)
        self._rebind(_Rebinding(span.views(buffer), record))
        self.traffic["read"] += span.nbytes

    def _copy(self, move: Move, buffer: torch.Tensor) -> None:
        self._copies.copy(buffer, move.span.bytes())
        self._rebind(_Rebinding(move.span.views(buffer)))
        if is_accelerator(move.place):
            self.traffic["uploaded"] += move.span.nbytes
        elif is_accelerator(move.source):
            self.traffic["downloaded"] += move.span.nbytes

    def _park(self, moves: list[Move], refill: Refill) -> None:
        if not moves:
            return
        with record_function("placement.download"):
            kept = self._kept_copies(moves)
            prints = _fingerprints([move.span for move in kept])
            fresh = self._reserve([move for move in moves if move not in kept])
            # Evictions go first, so that a refill that quantises on the device finds room.
            for move in sorted(moves, key=lambda move: move.source == RELEASED_DEVICE):
                if move in kept:
                    self._return_to_copy(move, kept[move], prints.get(move.span))
                elif move.source == RELEASED_DEVICE:
                    self._refill(move.span, next(fresh[move]), refill)
                else:
                    self._copy(move, next(fresh[move]))

    def _kept_copies(self, moves: list[Move]) -> dict[Move, Copy]:
        evictions = [move for move in moves if is_accelerator(move.source) and not move.loose]
        return {move: copy for move in evictions if (copy := self._host.copy_of(move.span))}

    def _return_to_copy(self, move: Move, copy: Copy, fingerprint: Fingerprint | None) -> None:
        """Nothing comes down if the weight still has the fingerprint that it went up with."""
        if fingerprint is not None and fingerprint == copy.fingerprint:
            self._rebind(_Rebinding(move.span.views(copy.buffer)))
            self.traffic["already on the host"] += move.span.nbytes
        else:
            copy.fingerprint = None
            self._copy(move, copy.buffer)

    def _reserve(self, moves: list[Move]) -> dict[Move, Iterator[torch.Tensor]]:
        """For each move, the source of its host buffer. They must be drawn in the moves' order."""
        groups: dict[_ArenaGroup, list[Move]] = {}
        for move in moves:
            is_refill = move.source == RELEASED_DEVICE
            is_loose = move.loose or (is_refill and not move.streamed)
            group = _ArenaGroup(is_loose, move.component.name, move.frozen, is_refill)
            groups.setdefault(group, []).append(move)
        sources = {}
        for group, members in groups.items():
            sizes = [move.span.nbytes for move in members]
            buffers = map(self._host.loose, sizes) if group.is_loose else self._host.reserve(sizes)
            sources.update(dict.fromkeys(members, buffers))
        return sources

    def _load(self, moves: list[Move], refill: Refill) -> dict[Span, torch.Tensor]:
        """Move spans to their devices. Return the host buffers that are worth keeping."""
        worth_keeping: dict[Span, torch.Tensor] = {}
        if not moves:
            return worth_keeping
        with record_function("placement.upload"):
            # What leaves another device goes first, and makes room there.
            for move in sorted(moves, key=lambda move: not is_accelerator(move.source)):
                span = move.span
                buffer = torch.empty(span.nbytes, dtype=torch.uint8, device=move.place)
                if move.source == RELEASED_DEVICE:
                    self._refill(span, buffer, refill)
                    continue
                if move.source == CPU and move.frozen and self._is_own_buffer(span):
                    worth_keeping[span] = span.bytes()
                elif move.source != CPU and (copy := self._host.copy_of(span)):
                    self._host.copies[buffer.untyped_storage()] = copy
                self._copy(move, buffer)
        return worth_keeping

    def _is_own_buffer(self, span: Span) -> bool:
        is_whole = span.nbytes == span.first.untyped_storage().nbytes()
        return is_whole and self._host.owns(span.first)

    def _keep_copies(self, uploaded: dict[Span, torch.Tensor]) -> None:
        prints = _fingerprints(list(uploaded))
        self.settle()
        for span, buffer in uploaded.items():
            # A buffer that the caller still views is theirs to read or overwrite.
            if is_unshared(buffer):
                self._host.copies[span.first.untyped_storage()] = Copy(buffer, prints.get(span))


def _fingerprints(spans: list[Span]) -> dict[Span, Fingerprint]:
    """Without room for the scratch there is no proof, and the weights are copied instead."""
    prints = fingerprints_if_room([span.bytes() for span in spans])
    return {} if prints is None else dict(zip(spans, prints, strict=True))


def _mend_tensors(diff: Diff) -> None:
    for tensor, place in diff.labels:
        if subclasses.is_wrapper(tensor):
            torch_private.set_wrapper_device(tensor, place)
        else:
            tensor.data = tensor.data.to(place)
    for move in diff.moves:
        gradient, parameter = move.ref.tensor, move.ref.owner
        # A gradient that was a view is a new tensor now, which its parameter must be given.
        if move.ref.kind == GRADIENT and parameter is not None and parameter.grad is not gradient:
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
