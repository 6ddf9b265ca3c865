"""One streamed block: its weights on the host, and their visit to the device."""

from __future__ import annotations

from typing import NamedTuple

import attrs
import torch
from torch import nn

from placement.runtime.libraries import subclasses, torch_private
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.host import ALIGNMENT, HostMemory, aligned, padded
from placement.runtime.memory.spans import Layout


@attrs.define
class _Piece:
    """Bytes that are contiguous on the host, and so go up in one copy."""

    arena: torch.Tensor
    start: int
    end: int
    offset: int
    """Where they go in the device's buffer."""


class _Member(NamedTuple):
    tensor: torch.Tensor
    on_host: torch.Tensor
    """Its data while it is not bound."""
    in_buffer: Layout


class StreamedBlock:
    """A block's streamed tensors, and where each of them lies in a buffer on the device.

    While it is not bound, they are ordinary host tensors that anyone may write. Binding gives the
    same tensor objects views of the buffer, so nothing that refers to them needs to know.
    """

    def __init__(
        self, name: str, module: nn.Module, tensors: list[torch.Tensor], host: HostMemory
    ) -> None:
        self.name = name
        self.module = module
        self.tensors = tensors
        self.wrappers = {id(tensor): tensor for tensor in tensors if subclasses.is_wrapper(tensor)}
        self.nbytes = 0
        self._host = host
        self._pieces: list[_Piece] = []
        self._members: list[_Member] = []
        self._lay_out()

    def __str__(self) -> str:
        return self.name

    def _lay_out(self) -> None:
        self._pieces, self._members, self.nbytes = [], [], 0
        for span in spans.group(t for t in self.tensors if t.is_cpu and spans.has_bytes(t)):
            if found := self._host.locate(span.first):
                arena, start = found.arena, found.start + span.start
            else:
                arena, start = span.bytes(), 0
            piece = self._piece_for(arena, start, span.nbytes)
            piece.end = start + span.nbytes
            offset = piece.offset + start - piece.start
            for tensor, layout in span.members:
                in_buffer = layout._replace(offset=offset + layout.offset)
                self._members.append(_Member(tensor, tensor.data, in_buffer))
            self.nbytes = offset + span.nbytes

    def _piece_for(self, arena: torch.Tensor, start: int, size: int) -> _Piece:
        """The last piece if these bytes follow on from it, or else a new one."""
        last = self._pieces[-1] if self._pieces else None
        if last and last.arena is arena and start == padded(last.end, size):
            return last
        # A tensor keeps its alignment, so that the same kernels are chosen for it.
        offset = aligned(self.nbytes) + start % ALIGNMENT
        self._pieces.append(_Piece(arena, start, start, offset))
        return self._pieces[-1]

    def refresh(self) -> None:
        """Follow weights whose storage was replaced, as merging a LoRA or a cast does."""
        if any(member.tensor.data_ptr() != member.on_host.data_ptr() for member in self._members):
            self._lay_out()

    def pieces(self) -> list[tuple[int, torch.Tensor]]:
        """The copies that fill a buffer: each an offset in it, and the host's bytes."""
        return [(piece.offset, piece.arena[piece.start : piece.end]) for piece in self._pieces]

    def locate(self, weight: torch.Tensor) -> Layout | None:
        """Where in a buffer a weight lies."""
        return next((member.in_buffer for member in self._members if member.tensor is weight), None)

    def bind(self, buffer: torch.Tensor) -> None:
        dtypes = {member.in_buffer.dtype for member in self._members}
        typed = {dtype: buffer.view(dtype) for dtype in dtypes}
        for tensor, _, layout in self._members:
            offset = layout.offset // layout.dtype.itemsize
            tensor.data = typed[layout.dtype].as_strided(layout.shape, layout.stride, offset)
        for wrapper in self.wrappers.values():
            torch_private.set_wrapper_device(wrapper, buffer.device)

    def unbind(self) -> None:
        for member in self._members:
            member.tensor.data = member.on_host
        for wrapper in self.wrappers.values():
            torch_private.set_wrapper_device(wrapper, CPU)

    def write_back(self) -> None:
        """Take over whatever was written or assigned to the weights while they were bound."""
        for member in self._members:
            if member.tensor.shape == member.on_host.shape:
                member.on_host.copy_(member.tensor.data)
