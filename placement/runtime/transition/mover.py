"""The one place where tensors move.

Whatever line an error or Ctrl-C stops it at, `settle` leaves every span whole at one end of its
move. Undoing is then just another list of moves.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from placement.runtime.libraries import huggingface, subclasses, torch_private
from placement.runtime.loading.refill import Refill
from placement.runtime.loading.released import ReleasedSpan
from placement.runtime.memory import devices
from placement.runtime.memory.devices import CPU, RELEASED_DEVICE
from placement.runtime.memory.fingerprint import Fingerprint, fingerprints
from placement.runtime.memory.host import Copy, HostMemory, is_unshared, return_pinned_memory
from placement.runtime.memory.spans import Span, has_bytes, rebind
from placement.runtime.modules.inventory import GRADIENT
from placement.runtime.transition.diff import Diff, Move


class Mover:
    def __init__(self, host: HostMemory) -> None:
        self._host = host
        self._binding: (
            tuple[list[tuple[torch.Tensor, torch.Tensor]], ReleasedSpan | None, bool] | None
        )
        self._binding = None
        self._busy: set[torch.device] = set()
        # Torch does not track the lifetime of an arena's slices, so they are held until the wait.
        self._in_flight: list[torch.Tensor] = []

    def run(self, changes: Diff, released_spans: dict[Span, ReleasedSpan], refill: Refill) -> None:
        """Free first, then fill. `absences` has a record for each span that is or will be gone."""
        moves = changes.moves
        for move in moves:
            if move.place == RELEASED_DEVICE:
                self._drop(move.span, released_spans[move.span])
        if any(move.place == RELEASED_DEVICE for move in moves):
            return_pinned_memory()
        self._park([move for move in moves if move.place == CPU], released_spans, refill)
        for device in {move.source for move in moves} - {CPU, RELEASED_DEVICE}:
            devices.trim_cache(device)
        loads = [move for move in moves if move.place not in (CPU, RELEASED_DEVICE)]
        loads.sort(key=lambda move: move.source in (CPU, RELEASED_DEVICE))
        uploaded = [pair for move in loads for pair in self._load(move, released_spans, refill)]
        for tensor, place in changes.labels:
            if subclasses.is_wrapper(tensor):
                torch_private.set_wrapper_device(tensor, place)
            else:
                tensor.data = tensor.data.to(place)
        for _, _, tensor, kind, owner in (move.ref for move in moves):
            # A gradient that was a view is a new tensor now, which its parameter must be given.
            if kind == GRADIENT and owner is not None and owner.grad is not tensor:
                owner.grad = tensor if owner.shape == tensor.shape else None
        for tensor in changes.renewals:
            if tensor.is_inference() and has_bytes(tensor):
                rebind(tensor, tensor.detach().clone())
        for tensor, learns in changes.learns:
            tensor.requires_grad = learns
        for module, training in changes.modes:
            module.training = training
        for module, _ in changes.modes:
            huggingface.match_kernels_to_mode(module)
        self._keep_copies(uploaded)

    def settle(self) -> None:
        """Finish the span that was being rebound, and wait for every copy."""
        self._finish_binding()
        for device in self._busy:
            torch.accelerator.synchronize(device)
        self._busy.clear()
        self._in_flight.clear()

    def _bind(
        self, span: Span, buffer: torch.Tensor, released_span: ReleasedSpan | None = None
    ) -> None:
        self._binding = (span.views(buffer), released_span, False)
        self._finish_binding()

    def _drop(self, span: Span, released_span: ReleasedSpan) -> None:
        empty = [(t, torch.empty(0, dtype=t.dtype, device=CPU)) for t, _ in span.members]
        self._binding = (empty, released_span, True)
        self._finish_binding()

    def _finish_binding(self) -> None:
        if self._binding is not None:
            pairs, released_span, gone = self._binding
            for tensor, data in pairs:
                rebind(tensor, data)
            if released_span is not None:
                released_span.gone = gone
            self._binding = None

    def _park(
        self, moves: list[Move], released_spans: dict[Span, ReleasedSpan], refill: Refill
    ) -> None:
        copies = {
            move: copy
            for move in moves
            if move.source not in (CPU, RELEASED_DEVICE)
            and not move.loose
            and (copy := self._host.copy_of(move.span))
        }
        proofs = dict(zip(copies, _fingerprints([move.span for move in copies]), strict=True))
        fresh = self._reserve([move for move in moves if move not in copies])
        # Evictions go first, so that a refill that quantises on the device finds room.
        for move in sorted(moves, key=lambda move: move.source == RELEASED_DEVICE):
            copy = copies.get(move)
            buffer = copy.buffer if copy else next(fresh[move])
            if move.source == RELEASED_DEVICE:
                refill.fill(released_spans[move.span], buffer)
                self._bind(move.span, buffer, released_spans[move.span])
                continue
            if copy is None or copy.fingerprint is None or copy.fingerprint != proofs[move]:
                if copy is not None:
                    copy.fingerprint = None
                self._copy(buffer, move.span.bytes())
            self._bind(move.span, buffer)

    def _reserve(self, moves: list[Move]) -> dict[Move, Iterator[torch.Tensor]]:
        """What lives and dies together shares arenas, so that no arena outlives its use."""
        groups: dict[tuple[bool, str, bool, bool], list[Move]] = {}
        for move in moves:
            loose = move.loose or (move.source == RELEASED_DEVICE and not move.streamed)
            key = (loose, move.component.name, move.frozen, move.source == RELEASED_DEVICE)
            groups.setdefault(key, []).append(move)
        sources = {}
        for key, members in groups.items():
            sizes = [move.span.nbytes for move in members]
            buffers = map(self._host.loose, sizes) if key[0] else self._host.reserve(sizes)
            sources.update(dict.fromkeys(members, buffers))
        return sources

    def _load(
        self, move: Move, released_spans: dict[Span, ReleasedSpan], refill: Refill
    ) -> list[tuple[Span, torch.Tensor]]:
        """Move a span to a device. Return it with its host buffer, if that is worth keeping."""
        span = move.span
        buffer = torch.empty(span.nbytes, dtype=torch.uint8, device=move.place)
        if move.source == RELEASED_DEVICE:
            refill.fill(released_spans[span], buffer)
            self._bind(span, buffer, released_spans[span])
            return []
        source = span.bytes()
        keep = move.frozen and move.source == CPU and self._host.owns(source)
        if move.source != CPU and (copy := self._host.copy_of(span)):
            self._host.copies[buffer.untyped_storage()] = copy
        self._copy(buffer, source)
        self._bind(span, buffer)
        whole = span.nbytes == source.untyped_storage().nbytes()
        return [(span, source)] if keep and whole else []

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        host = target if target.is_cpu else source
        pinned = host.is_cpu and target.device != source.device and host.is_pinned()
        if pinned:
            self._busy.add(source.device if target.is_cpu else target.device)
            self._in_flight.append(host)
        target.copy_(source, non_blocking=pinned)

    def _keep_copies(self, uploaded: list[tuple[Span, torch.Tensor]]) -> None:
        proofs = _fingerprints([span for span, _ in uploaded])
        self.settle()
        for (span, buffer), proof in zip(uploaded, proofs, strict=True):
            # A buffer that the caller still views is theirs to read or overwrite.
            if is_unshared(buffer):
                self._host.copies[span.first.untyped_storage()] = Copy(buffer, proof)


def _fingerprints(spans: Sequence[Span]) -> Sequence[Fingerprint | None]:
    """Without room for the scratch there is no proof, and the weights are copied instead."""
    try:
        return fingerprints([span.bytes() for span in spans])
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
    return [None] * len(spans)
