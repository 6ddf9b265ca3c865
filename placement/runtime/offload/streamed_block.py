"""One streamed block: its weights on the host or on disk, and their visit to the device."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.away import classes
from placement.runtime.away.absent import AbsentValue, value_of
from placement.runtime.libraries import peft, subclasses, torch_private
from placement.runtime.loading.read_ahead import DiskRegion
from placement.runtime.loading.released import ReleasedSpan
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.host import ALIGNMENT, HostMemory, aligned, padded
from placement.runtime.memory.spans import Layout, Span


@attrs.define
class _Piece:
    """Bytes that are contiguous on the host, and so go up in one copy."""

    arena: torch.Tensor
    start: int
    end: int
    offset: int
    """Where they go in the device's buffer."""


def _piece_for(
    pieces: list[_Piece], end: int, arena: torch.Tensor, start: int, size: int
) -> _Piece:
    """The last piece if these bytes follow on from it, or else a new one after `end`."""
    if pieces and pieces[-1].arena is arena and start == padded(pieces[-1].end, size):
        return pieces[-1]
    # A tensor keeps its alignment, so that the same kernels are chosen for it.
    pieces.append(_Piece(arena, start, start, aligned(end) + start % ALIGNMENT))
    return pieces[-1]


class _Member(NamedTuple):
    """One streamed tensor, on the host and in the device's buffer."""

    tensor: torch.Tensor
    on_host: torch.Tensor
    """Its data while it is not bound. That of a released one is empty."""
    address: int
    """That of `on_host`."""
    in_buffer: Layout


def _members_of(span: Span, offset: int) -> list[_Member]:
    members = []
    for tensor, layout in span.members:
        in_buffer = layout._replace(offset=offset + layout.offset)
        members.append(_Member(tensor, tensor.data, tensor.data_ptr(), in_buffer))
    return members


class AnchoredView(NamedTuple):
    """A view of a buffer, told by the weight that it lies in, so that it outlasts a new layout."""

    tensor: torch.Tensor
    dtype: torch.dtype
    """That of the weight."""
    layout: Layout


class _Marks(NamedTuple):
    """What changes when a bound block's weights are written."""

    tensors: list[tuple[int, int]]
    """Each member's address and version."""
    merges: list[tuple[str, ...]]
    """Each PEFT layer's merged adapters."""


class _Widened(NamedTuple):
    """A bound weight that was cast to a wider dtype, as diffusers' layerwise casting does."""

    narrow: torch.Tensor
    address: int
    version: int


class StreamedBlock:
    """A block's streamed tensors, and where each of them lies in a buffer on the device.

    While it is not bound, they are host tensors or released ones, which anyone may write. Binding
    gives the same tensor objects views of the buffer, so nothing that refers to them needs to know.
    Call its methods under `as_stored`.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        tensors: list[torch.Tensor],
        host: HostMemory,
        aliases: Aliases,
        released: Mapping[int, ReleasedSpan],
    ) -> None:
        self.name = name
        self.module = weakref.ref(module)
        self.tensors = tensors
        self.wrappers = {id(tensor): tensor for tensor in tensors if subclasses.is_wrapper(tensor)}
        self.nbytes = 0
        self.learns = False
        """Whether any of them required grad when it was last bound."""
        self.records = list({released[id(t)]: None for t in tensors if id(t) in released})
        """Its spans that were left in the checkpoint. One that is written to comes to RAM."""
        self.on_disk = DiskRegion(())
        self._disk_start = 0
        self._absent: list[tuple[torch.Tensor, AbsentValue]] = []
        """While it is bound: each released tensor, and what it was marked with."""
        self._unsaved: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The released tensors that may have been written while bound, with their values."""
        self._ordinary = [t for t in tensors if classes.plain_class(t) is nn.Parameter]
        self._host = host
        self._in_ram: list[tuple[int, torch.Tensor]] = []
        self._members: list[_Member] = []
        self._by_offset: list[_Member] = []
        self._in_buffer: dict[int, Layout] = {}
        self.note_adapters(module)
        self._anchors: dict[Layout, AnchoredView] = {}
        """What `anchor` has answered. Every step saves the same views."""
        self._buffer: torch.UntypedStorage | None = None
        """The one that it is bound to."""
        self._when_bound: _Marks | None = None
        self._marked: list[tuple[torch.Tensor, type]] = []
        """While it is bound: each ordinary weight, and the class that it had on the host."""
        self._aliases = aliases
        self._widened: dict[torch.Tensor, _Widened] = {}
        self._lay_out()

    def __str__(self) -> str:
        return self.name

    def _lay_out(self) -> None:
        pieces: list[_Piece] = []
        members: list[_Member] = []
        nbytes = 0
        on_disk = DiskRegion([record for record in self.records if record.gone])
        gone = {id(tensor) for record in on_disk.offsets for tensor, _ in record.span.members}
        present = [t for t in self.tensors if t.is_cpu and id(t) not in gone]
        for span in spans.group(filter(spans.has_bytes, present)):
            if found := self._host.locate(span.first):
                arena, start = found.arena, found.start + span.start
            else:
                arena, start = span.bytes(), 0
            piece = _piece_for(pieces, nbytes, arena, start, span.nbytes)
            piece.end = start + span.nbytes
            offset = piece.offset + start - piece.start
            members += _members_of(span, offset)
            nbytes = offset + span.nbytes
        self.on_disk, self._disk_start = on_disk, aligned(nbytes)
        for record, offset in on_disk.offsets.items():
            members += _members_of(record.span, self._disk_start + offset)
            nbytes = self._disk_start + on_disk.nbytes
        filled = [member for member in members if all(member.in_buffer.shape)]
        self._by_offset = sorted(filled, key=lambda member: member.in_buffer.offset)
        self._in_buffer = {id(member.tensor): member.in_buffer for member in members}
        self._anchors = {}
        self._dtypes = {member.in_buffer.dtype for member in members}
        in_ram = [(piece.offset, piece.arena[piece.start : piece.end]) for piece in pieces]
        # The members come last, since `refresh` goes by them to see if this is to be done again.
        self._in_ram, self.nbytes, self._members = in_ram, nbytes, members

    def note_adapters(self, module: nn.Module) -> None:
        self._mergeable = [weakref.ref(layer) for layer in peft.mergeable_layers(module)]

    def knows_the_adapters_of(self, module: nn.Module) -> bool:
        return [layer() for layer in self._mergeable] == peft.mergeable_layers(module)

    def refresh(self) -> None:
        """Follow weights whose storage was replaced, as merging a LoRA or a cast does."""
        if not self._members:
            self._lay_out()
        for tensor, _, address, in_buffer in self._members:
            if tensor.data_ptr() != address or tensor.dtype != in_buffer.dtype:
                self._lay_out()
                return

    def pieces(
        self, read: Iterable[tuple[int, torch.Tensor]] = ()
    ) -> list[tuple[int, torch.Tensor]]:
        """The copies that fill a buffer: each an offset in it, and the host's bytes.

        `read` has those of `on_disk`, by their offsets in that.
        """
        return self._in_ram + [(self._disk_start + offset, chunk) for offset, chunk in read]

    def has(self, tensor: torch.Tensor | None) -> bool:
        return id(tensor) in self._in_buffer or id(tensor) in self.wrappers

    def shares_buffer_with(self, tensor: torch.Tensor) -> bool:
        return spans.has_bytes(tensor) and tensor.untyped_storage() is self._buffer

    def anchor(self, view: torch.Tensor) -> AnchoredView:
        """Describe a view of the block's buffer."""
        layout = Layout.of(view)
        if known := self._anchors.get(layout):
            return known
        index = bisect.bisect(self._by_offset, layout.offset, key=lambda m: m.in_buffer.offset)
        tensor, *_, in_buffer = self._by_offset[max(index - 1, 0)]
        relative = layout._replace(offset=layout.offset - in_buffer.offset)
        self._anchors[layout] = AnchoredView(tensor, in_buffer.dtype, relative)
        return self._anchors[layout]

    def view(self, anchored: AnchoredView, buffer: torch.Tensor) -> torch.Tensor:
        in_buffer = self._in_buffer[id(anchored.tensor)]
        if in_buffer.dtype != anchored.dtype:
            raise StateError(f"a weight of {self} was cast between a forward and its backward.")
        return anchored.layout.over(buffer, in_buffer.offset)

    def bind(self, buffer: torch.Tensor, is_watched: bool) -> None:
        """A block that `is_watched` is about to run, and may write its weights through `.data`."""
        self._marked = [(t, type(t)) for t in self._ordinary]
        if self.records:
            self._absent = [(t, value) for t in self.tensors if (value := value_of(t))]
            for tensor, _ in self._absent:
                classes.unmark(tensor)
        self._buffer = buffer.untyped_storage()
        typed = {dtype: buffer.view(dtype) for dtype in self._dtypes}
        for tensor, _, _, layout in self._members:
            offset = layout.offset // layout.dtype.itemsize
            tensor.data = typed[layout.dtype].as_strided(layout.shape, layout.stride, offset)
        for wrapper in self.wrappers.values():
            torch_private.set_wrapper_device(wrapper, buffer.device)
        self.learns = any(tensor.requires_grad for tensor in self.tensors)
        self._when_bound = self._marks()
        self.watch(is_watched)

    def watch(self, is_watched: bool) -> None:
        """Optimizers choose their kernels by a weight's exact class, so a step is not watched."""
        cls = self._aliases.watched if is_watched else nn.Parameter
        for weight in self._ordinary:
            weight.__class__ = cls

    def cast(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        """Cast a bound weight. One that is widened and narrowed again needs no download."""
        now = weight.detach()
        if self._narrow_again(weight, dtype):
            return
        spans.cast(weight, dtype, torch.preserve_format)
        if dtype.itemsize > now.itemsize:
            self._widened[weight] = _Widened(now, weight.data_ptr(), torch_private.version(weight))

    def _narrow_again(self, weight: torch.Tensor, dtype: torch.dtype | None) -> bool:
        widened = self._widened.pop(weight, None)
        if widened is None or dtype not in (None, widened.narrow.dtype) or weight.grad is not None:
            return False
        now = (weight.data_ptr(), torch_private.version(weight))
        if now != (widened.address, widened.version) or id(weight) in self._aliases.written():
            return False
        weight.data = widened.narrow
        return True

    def _marks(self) -> _Marks:
        tensors = [(m.tensor.data_ptr(), torch_private.version(m.tensor)) for m in self._members]
        return _Marks(tensors, [peft.merged_adapters(layer()) for layer in self._mergeable])

    def copies_home(self, weights: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each of these bound weights, its data on the host and on the device."""
        wanted = set(map(id, weights))
        return [(m.on_host, m.tensor.data) for m in self._members if id(m.tensor) in wanted]

    def forget_writes(self, weights: list[torch.Tensor]) -> None:
        """These are on their way home, so `unbind` need not copy them."""
        wanted, now = set(map(id, weights)), self._marks() if weights else None
        for index, member in enumerate(self._members):
            if now and self._when_bound and id(member.tensor) in wanted:
                self._when_bound.tensors[index] = now.tensors[index]

    def unbind(self, trusts_marks: bool) -> bool:
        """Give the tensors their host data again, with whatever was written to them meanwhile.

        A write through `.data` leaves no mark on the weight. It is seen while the block is watched,
        and PEFT's by its list of merged adapters. For any other, say that the marks are not to be
        trusted. Return whether anything came down.
        """
        for weight in list(self._widened):  # A checkpoint's recomputation may stop inside a layer.
            self._narrow_again(weight, None)
        now, then = self._marks(), self._when_bound
        if not trusts_marks or then is None or now.merges != then.merges:
            written = list(range(len(self._members)))
        elif now == then:
            written = []
        else:
            written = [i for i, mark in enumerate(now.tensors) if mark != then.tensors[i]]
        if through_data := self._aliases.written():
            aliased = [i for i, m in enumerate(self._members) if id(m.tensor) in through_data]
            written = sorted({*written, *aliased})
        for index in written:
            self._write_back(index)
        for tensor, marked in self._marked:
            tensor.__class__ = marked
        self._give_back_data()
        for wrapper in self.wrappers.values():
            torch_private.set_wrapper_device(wrapper, CPU)
        self._buffer, self._when_bound, self._marked, self._absent = None, None, [], []
        self._aliases.taken.clear()
        if written:
            self._lay_out()
        return bool(written)

    def _give_back_data(self) -> None:
        # An alias from before, such as a state dict's, may have had one read while it was bound.
        brought = [record for record in self.on_disk.offsets if not record.gone]
        in_ram = {id(tensor) for record in brought for tensor, _ in record.span.members}
        for member in self._members:
            if id(member.tensor) not in in_ram:
                member.tensor.data = member.on_host
        for tensor, value in self._absent:
            if value.present is None:
                value.mark(tensor)
            else:
                classes.unmark(tensor)

    def keep_writes_to_released(self) -> None:
        """After `unbind`, write as a script would. A weight that has not changed stays on disk."""
        while self._unsaved:
            tensor, data = self._unsaved.pop()
            value = value_of(tensor)
            if value is not None:
                value.bring(holds=False)
            if (data.shape, data.dtype) == (tensor.shape, tensor.dtype):
                tensor.data.copy_(data)
            else:
                tensor.data = data.cpu()
            if value is not None:
                value.after_use()

    def _write_back(self, index: int) -> None:
        member = self._members[index]
        data = member.tensor.data
        if all(member.in_buffer.shape) and not member.on_host.numel():
            if not data.is_cpu:
                self._unsaved.append((member.tensor, data))
        elif (data.shape, data.dtype) == (member.on_host.shape, member.on_host.dtype):
            member.on_host.copy_(data)
        else:  # bitsandbytes casts its biases in their first forward.
            self._members[index] = member._replace(on_host=data.cpu())

    def let_go(self) -> None:
        """Drop every reference to the host's memory, until the next `refresh`."""
        self._members, self._in_ram, self._by_offset = [], [], []


class Aliases:
    """The `.data` that was taken of a bound block's weights, which shows a write through it.

    One streamer's blocks share it, and so share `watched`, the class of a weight while its block
    runs. With a class for each, `torch.compile` would take them for different blocks.
    """

    def __init__(self) -> None:
        self.taken: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each weight, and its alias."""
        descriptor: Any = torch.Tensor.data
        owner = weakref.ref(self)

        def data(weight: torch.Tensor) -> torch.Tensor:
            alias: torch.Tensor = descriptor.__get__(weight)
            if (found := owner()) is not None and not alias.is_inference():
                found.taken.append((weight, alias))
            return alias

        self.watched = classes.marked_class(
            nn.Parameter, None, data=property(data, descriptor.__set__)
        )

    def written(self) -> set[int]:
        return {id(weight) for weight, alias in self.taken if torch_private.version(alias)}
