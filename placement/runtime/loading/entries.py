"""The tensors of a checkpoint, and reading their bytes.

Files are read, and never mapped. Windows charges a copy-on-write mapping to the paging file in
full, and touching the mapping of a file that was cut short kills the process. Each read opens its
file anew, so any thread may read, and nothing has to be closed.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import attrs
import numpy as np
import torch

from placement.checkpoints.weight_names import unreadable
from placement.errors import StateError
from placement.runtime.libraries.quantizers.unpacking import unpack

_CONTENT = operator.attrgetter("st_ino", "st_size", "st_mtime_ns")


@attrs.frozen(eq=False)
class WeightFile:
    """A file as it was when it was opened. After a write to it, or over it, it is not equal."""

    path: Path
    status: os.stat_result

    @classmethod
    def of(cls, path: Path, stream: BinaryIO) -> WeightFile:
        return cls(path, os.fstat(stream.fileno()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, WeightFile) or _CONTENT(self.status) != _CONTENT(other.status):
            return False
        # A program can put the time of modification back, and not that of the change of status.
        # A new hard link moves the latter too, and changes no byte.
        is_untouched = self.status.st_ctime_ns == other.status.st_ctime_ns
        return is_untouched or self.status.st_nlink != other.status.st_nlink

    def __hash__(self) -> int:
        return hash(_CONTENT(self.status))


class Extent(NamedTuple):
    """A run of bytes in a file."""

    file: WeightFile
    start: int
    nbytes: int


def extents_within(extents: Sequence[Extent], start: int, nbytes: int) -> Iterator[Extent]:
    """Where `nbytes` of these extents lie, from `start`, as if they stood end to end."""
    for extent in extents:
        if nbytes and start < extent.nbytes:
            count = min(nbytes, extent.nbytes - start)
            yield Extent(extent.file, extent.start + start, count)
            nbytes -= count
        start = max(0, start - extent.nbytes)


def read_extents(extents: Iterator[Extent], target: memoryview) -> None:
    """Fill `target`. The bytes count only if this returns, since the file is checked afterwards."""
    for file, own in itertools.groupby(extents, lambda extent: extent.file):
        try:
            with file.path.open("rb") as stream:
                is_whole = True
                for _, start, nbytes in own:
                    stream.seek(start)
                    is_whole &= stream.readinto(target[:nbytes]) == nbytes
                    target = target[nbytes:]
                is_same = WeightFile.of(file.path, stream) == file
        except OSError as error:
            raise unreadable(file.path, error) from None
        if not (is_whole and is_same):
            raise StateError(f"{file.path}: was cut short or changed while it was being read.")


class Packed(NamedTuple):
    """How a weight is stored that must be unpacked for use. See `unpacking.py`."""

    packing: str
    qdata: Entry
    scale: Entry | None


@attrs.frozen(eq=False)
class Entry:
    """One tensor of a checkpoint, not yet read. `source` names its file, for errors."""

    source: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]
    """The result may be a callable's own tensor, so it must be copied before it is kept."""
    extents: tuple[Extent, ...] | None = None
    """Where the bytes of what `read` gives lie, in order, if they lie in a file."""
    packed: Packed | None = None

    @classmethod
    def in_file(
        cls, source: str, shape: tuple[int, ...], dtype: torch.dtype, extents: tuple[Extent, ...]
    ) -> Entry:
        read = functools.partial(_read_whole, shape, dtype, extents)
        return cls(source, shape, dtype, read, extents)

    @classmethod
    def of_packed(
        cls, shape: tuple[int, ...], packing: str, qdata: Entry, scale: Entry | None = None
    ) -> Entry:
        """Plain fp8 is read as it is, since a cast unpacks it. Any other is read as fp32."""
        packed = Packed(packing, qdata, scale)
        if scale is None and qdata.dtype.is_floating_point:
            return attrs.evolve(qdata, packed=packed)
        read = functools.partial(_read_unpacked, shape, packed)
        return cls(qdata.source, shape, torch.float32, read, packed=packed)

    @property
    def stored_as(self) -> str:
        """The name of its dtype, as `checkpoints/packings.py` has them."""
        return self.packed.packing if self.packed else str(self.dtype).removeprefix("torch.")

    def flattened(self) -> Entry:
        shape = (math.prod(self.shape),)
        return attrs.evolve(self, shape=shape, read=lambda: self.read().reshape(shape))

    def read_into(self, target: torch.Tensor, first: int) -> None:
        """Fill a flat host tensor of its dtype from its `extents`, from value number `first` on."""
        assert self.extents is not None
        extents = extents_within(self.extents, first * self.dtype.itemsize, target.nbytes)
        read_extents(extents, target.view(torch.uint8).numpy().data)


def new_tensor(count: int, dtype: torch.dtype) -> torch.Tensor:
    if not count:
        return torch.empty(0, dtype=dtype, device="cpu")
    # torch aligns what it allocates, and glibc is slow to reuse the holes that this leaves.
    return torch.from_numpy(np.empty(count * dtype.itemsize, np.uint8)).view(dtype)


def _read_whole(
    shape: tuple[int, ...], dtype: torch.dtype, extents: tuple[Extent, ...]
) -> torch.Tensor:
    values = new_tensor(math.prod(shape), dtype)
    if len(values):
        read_extents(iter(extents), values.view(torch.uint8).numpy().data)
    return values.view(shape)


def _read_unpacked(shape: tuple[int, ...], packed: Packed) -> torch.Tensor:
    scale = packed.scale.read() if packed.scale else None
    return unpack(packed.packing, packed.qdata.read(), scale, shape, torch.float32)
