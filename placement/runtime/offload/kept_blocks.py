"""Keeping the blocks that end a backward in their buffers, since the next forward starts with them.

[Note: kept blocks]
The weights of a kept block are on the host as ever, for the script to read and write. Its buffer is
only a copy, and is used again only if nothing can have written to them since it was uploaded.

- Any use of a streamed weight that could write, or that gives an alias, drops the copies. The marks
  report those: see [Note: marked tensors].
- A block is not kept while an alias from before is alive, nor once its address has been given out.
- What gets past the marks, as under `DisableTorchFunction`, shows in a weight's `_Stamp`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from placement.runtime.away import classes, on_host
from placement.runtime.libraries import torch_private
from placement.runtime.memory.host import HostMemory, is_unshared
from placement.runtime.memory.spans import raw_bytes
from placement.runtime.memory.transfers import SideStream
from placement.runtime.offload.streamed_block import StreamedBlock

_SAMPLED_BYTES = 256


class _Stamp(NamedTuple):
    """A weight on the host, as it was when its block went up."""

    marked_class: type
    address: int
    version: int
    sample: bytes
    """For an alias that torch tells nobody of, as `other.data = weight` makes, and that is gone."""


class KeptBlocks:
    """Decides which of a streamer's buffers outlast a backward. See [Note: kept blocks]."""

    def __init__(
        self, blocks: Sequence[StreamedBlock], uploads: SideStream[StreamedBlock], host: HostMemory
    ) -> None:
        self.is_allowed = False
        """Whether the phase leaves room for them. The engine sets this."""
        self.are_waiting = False
        """True from the end of a backward until a block is next bound."""
        self._uploads, self._host = uploads, host
        self._are_ordinary = all(map(_is_ordinary, blocks))
        self._stamps: dict[StreamedBlock, list[_Stamp]] = {}
        self._compute: torch.Stream | None = None
        """The stream that the buffers were allocated on, and so may be used on."""

    def note_upload(self, block: StreamedBlock, is_among_first: bool) -> None:
        """Call this under `plain_tensors`, before the block's weights start to go up."""
        self._stamps.pop(block, None)
        may_stay = self.is_allowed and self._are_ordinary and is_among_first
        if may_stay and (stamps := self._stamp(block)):
            self._stamps[block] = stamps
            self._compute = torch.accelerator.current_stream(self._uploads.device)

    def keep(self) -> None:
        """Free every buffer but those that the next forward may use."""
        self.are_waiting = True
        for block in self._uploads:
            if block not in self._stamps:
                self._uploads.free(block)

    def drop(self) -> None:
        """The host's weights may be about to change."""
        self._stamps.clear()
        if self.are_waiting:
            self._uploads.free_all()
            self.are_waiting = False

    def drop_stale(self) -> None:
        """Call this before any buffer is used."""
        if not self.are_waiting:
            return
        if self._compute != torch.accelerator.current_stream(self._uploads.device):
            self.drop()
        with torch_private.plain_tensors():
            for block in self._uploads:
                if block not in self._stamps or self._stamps[block] != self._stamp(block):
                    self._uploads.free(block)
        self.are_waiting = False

    def _stamp(self, block: StreamedBlock) -> list[_Stamp] | None:
        """`None` if a weight could be written without our knowing."""
        stamps = []
        for weight in block.tensors:
            if not self._is_guarded(weight):
                return None
            values = raw_bytes(weight.untyped_storage()).numpy()
            # An odd step meets the low bytes too, which are all that a small update changes.
            sample = values[:: len(values) // _SAMPLED_BYTES | 1].tobytes()
            version = torch_private.version(weight)
            stamps.append(_Stamp(type(weight), weight.data_ptr(), version, sample))
        return stamps

    def _is_guarded(self, weight: torch.Tensor) -> bool:
        """Whether it is frozen, and its memory is ours and can be reached only through its mark."""
        if weight.requires_grad or not on_host.is_on_host(weight) or on_host.is_exposed(weight):
            return False
        if self._host.locate(weight) is None:
            return False
        # The block has an alias of its own.
        return is_unshared(weight, beside=1) and torch_private.is_held_by_python_alone(weight)


def _is_ordinary(block: StreamedBlock) -> bool:
    """Quantised weights are not marked, and their libraries cast and repack them."""
    if block.records:
        return False
    return all(classes.plain_class(t) is nn.Parameter and t.itemsize > 1 for t in block.tensors)
