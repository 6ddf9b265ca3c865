"""One streamed block: its weights on the host, and their visit to the device."""

from __future__ import annotations

import attrs
import torch
from torch import nn

from placement.runtime.libraries import subclasses, torch_private
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.host import ALIGNMENT, HostMemory, padded
from placement.runtime.memory.spans import Layout


@attrs.define
class _Run:
    """Bytes that are contiguous on the host, and so go up in one copy."""

    arena: torch.Tensor
    start: int
    end: int
    offset: int

    def host(self) -> torch.Tensor:
        return self.arena[self.start : self.end]


class StreamedBlock:
    """While it is not running, its tensors are ordinary host tensors that anyone may write."""

    def __init__(self, module: nn.Module, tensors: list[torch.Tensor], host: HostMemory) -> None:
        self.module = module
        self.tensors = tensors
        self.wrappers = {id(tensor): tensor for tensor in tensors if subclasses.is_wrapper(tensor)}
        self._host = host
        self._lay_out()

    def _lay_out(self) -> None:
        self._runs: list[_Run] = []
        self._members: list[tuple[torch.Tensor, torch.Tensor, Layout, int]] = []
        self.nbytes = 0
        for span in spans.group(t for t in self.tensors if t.is_cpu and spans.has_bytes(t)):
            found = self._host.locate(span.first)
            arena, start = (found.arena, found.start + span.start) if found else (span.bytes(), 0)
            run = self._runs[-1] if self._runs else None
            if run is None or run.arena is not arena or start != padded(run.end, span.nbytes):
                offset = padded(self.nbytes, ALIGNMENT << 4) + start % ALIGNMENT
                run = _Run(arena, start, start, offset)
                self._runs.append(run)
            run.end = start + span.nbytes
            offset = run.offset + start - run.start
            self._members += [(t, t.data, layout, offset) for t, layout in span.members]
            self.nbytes = offset + span.nbytes

    def refresh(self) -> None:
        """Follow weights whose storage was replaced, as merging a LoRA or a cast does."""
        if any(tensor.data_ptr() != home.data_ptr() for tensor, home, _, _ in self._members):
            self._lay_out()

    def upload(self, slot: torch.Tensor) -> None:
        for run in self._runs:
            host = run.host()
            slot[run.offset : run.offset + len(host)].copy_(host, non_blocking=True)

    def write_back(self) -> None:
        """Take over whatever was written or assigned to the weights while they were bound."""
        for tensor, home, _, _ in self._members:
            if tensor.shape == home.shape:
                home.copy_(tensor.data)

    def locate(self, weight: torch.Tensor) -> Layout | None:
        """Where in a slot a weight lies."""
        found = (
            layout._replace(offset=start + layout.offset)
            for tensor, _, layout, start in self._members
            if tensor is weight
        )
        return next(found, None)

    def bind(self, slot: torch.Tensor) -> None:
        typed: dict[torch.dtype, torch.Tensor] = {}
        for tensor, _, (dtype, shape, stride, offset, _), start in self._members:
            if dtype not in typed:
                typed[dtype] = slot.view(dtype)
            tensor.data = typed[dtype].as_strided(shape, stride, (start + offset) // dtype.itemsize)
        for wrapper in self.wrappers.values():
            torch_private.set_wrapper_device(wrapper, slot.device)

    def unbind(self) -> None:
        for tensor, home, _, _ in self._members:
            tensor.data = home
        for wrapper in self.wrappers.values():
            torch_private.set_wrapper_device(wrapper, CPU)
