"""Fingerprints of bytes, computed where the bytes are.

A write through `.data` leaves no trace in a version counter, so only the values can prove that a
copy is current. Each row of 32-bit words is widened to 64 bits, multiplied by odd pseudo-random
keys and summed. Any change to one word changes the sum. Summing 64-bit words instead would miss
two sign flips, and `torch.hash_tensor` misses swaps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from placement.runtime.memory.devices import CPU, is_out_of_memory
from placement.runtime.memory.host import Fingerprint, HostMemory
from placement.runtime.memory.transfers import CopyBatch
from placement.units import MIB

Key = TypeVar("Key")

_ROW = 1 << 16
# Keys 0.5 MiB, products 2.5 MiB, small tensors stacked 0.5 MiB, sums 0.25 MiB: under 4 MiB.
_PRODUCTS = 5 * _ROW
_STACKED = 2 * _ROW
_SUMS = 1 << 15
AMPLE_ROOM = 64 * MIB
"""With this much more scratch, a launch reads so many bytes that its own cost does not matter."""


def fingerprints(buffers: Sequence[torch.Tensor]) -> list[Fingerprint]:
    """Fingerprint byte tensors, and wait for the result. It is the same on every device."""
    batch = FingerprintBatch[int](CopyBatch(), HostMemory(pinned_limit=0))
    batch.add(dict(enumerate(buffers)))
    return list(batch.read().values())


def digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """One number for the values of each plain tensor, whatever its strides."""
    dense = [tensor.detach().resolve_conj().contiguous() for tensor in tensors]
    # One element counts as contiguous with any stride, and could then not be viewed as bytes.
    buffers = [each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in dense]
    return [hash(fingerprint) for fingerprint in fingerprints(buffers)]


class FingerprintBatch(Generic[Key]):
    """Fingerprints that are queued on their devices, and that the host waits for only in `read`.

    It holds no device memory between calls: the sums are on their way to the host by then.
    """

    def __init__(self, copies: CopyBatch, host: HostMemory) -> None:
        self._copies, self._host = copies, host
        self._keys: list[Key] = []
        self._owners: list[Key] = []
        """Whose each of the sums is."""
        self._sums: list[torch.Tensor] = []

    def add(
        self, buffers: Mapping[Key, torch.Tensor], room: int = 0, is_tight: bool = False
    ) -> None:
        """Queue byte tensors, using up to `room` bytes beyond the 4 MiB that are always allowed.

        If memory `is_tight`, the scratch is no larger than the largest of them needs.
        """
        keys_by_device: dict[torch.device, list[Key]] = {}
        for key, buffer in buffers.items():
            if buffer.numel():
                keys_by_device.setdefault(buffer.device, []).append(key)
        owners, sums = [], []
        for device, keys in keys_by_device.items():
            own = [buffers[key] for key in keys]
            if device == CPU:
                for key, found in zip(keys, map(_sums_on_host, own), strict=True):
                    owners += [key] * len(found)
                    sums.append(found)
                continue
            words = max(map(_count_words, own)) if is_tight else sum(map(len, own))
            scratch = _Scratch(device, words, room, self._download)
            owners += [keys[index] for index in scratch.add_up(own)]
            sums += scratch.downloads
        self._keys += buffers
        self._owners += owners
        self._sums += sums

    def add_if_room(self, buffers: Mapping[Key, torch.Tensor], room: int = 0) -> bool:
        """As `add`, but false if a device has no memory for even the smallest scratch."""
        for attempt in dict.fromkeys(((room, False), (0, False), (0, True))):
            try:
                self.add(buffers, *attempt)
                return True
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
        return False

    def _download(self, sums: torch.Tensor) -> torch.Tensor:
        on_host = self._host.scratch(sums.nbytes).view(torch.int64)
        self._copies.copy(on_host, sums)
        return on_host

    def read(self) -> dict[Key, Fingerprint]:
        if self._sums:
            self._copies.wait()
        found: dict[Key, list[int]] = {key: [] for key in self._keys}
        values = [value for part in self._sums for value in part.tolist()]
        for key, value in zip(self._owners, values, strict=True):
            found[key].append(value)
        return {key: tuple(sums) for key, sums in found.items()}


class _Scratch:
    """The working memory on one device, for up to `most` words at a time. It is used once.

    Sums collect on the device, and go to `download` in one piece when there is no room for more.
    """

    def __init__(
        self,
        device: torch.device,
        most: int,
        room: int,
        download: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        def words(limit: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.empty(min(limit, max(most, 1)), dtype=dtype, device=device)

        extra_rows = min(max(room, 0), AMPLE_ROOM) // (8 * _ROW)
        self._chunk = _PRODUCTS + extra_rows * _ROW
        self._products = words(self._chunk)
        self._stacked = words(_STACKED, torch.int32)
        self._sums = words(_SUMS)
        self._keys = _keys(words(_ROW), self._products)
        self._used = 0
        self._download = download
        self.downloads: list[torch.Tensor] = []

    def add_up(self, buffers: Sequence[torch.Tensor]) -> list[int]:
        """Fill `downloads`. Return, for each sum in them, the index of its buffer."""
        owners: list[int] = []
        small: dict[int, list[tuple[int, torch.Tensor]]] = {}
        for index, buffer in enumerate(buffers):
            words = _as_words(buffer)
            whole = words.numel() // _ROW * _ROW
            for chunk in words[:whole].split(self._chunk) if whole else ():
                owners += [index] * self._add(chunk.view(-1, _ROW))
            if words.numel() > whole and words.dtype == torch.int32:
                small.setdefault(words.numel() - whole, []).append((index, words[whole:]))
            elif words.numel() > whole:
                owners += [index] * self._add(words[whole:].view(1, -1))
        # Equal sizes share one launch, since a launch costs more than a small tensor's bytes.
        for size, entries in small.items():
            step = len(self._stacked) // size
            for at in range(0, len(entries), step):
                indices, rows = zip(*entries[at : at + step], strict=True)
                stacked = self._stacked[: len(rows) * size]
                self._add(torch.cat(rows, out=stacked).view(-1, size))
                owners += indices
        self._flush()
        return owners

    def _add(self, rows: torch.Tensor) -> int:
        for part in rows.split(len(self._sums)):
            if self._used + len(part) > len(self._sums):
                self._flush()
            products = self._products[: part.numel()].view(part.shape)
            torch.mul(part, self._keys[: part.shape[1]], out=products)
            torch.sum(products, 1, out=self._sums[self._used : self._used + len(part)])
            self._used += len(part)
        return len(rows)

    def _flush(self) -> None:
        self.downloads.append(self._download(self._sums[: self._used]))
        self._used = 0


def _sums_on_host(buffer: torch.Tensor) -> torch.Tensor:
    """NumPy widens, multiplies and adds in one pass. torch's three are many times slower here."""
    words, keys = _as_words(buffer).numpy(), _host_keys()
    whole = len(words) // _ROW * _ROW
    sums = np.einsum("ij,j->i", words[:whole].reshape(-1, _ROW), keys)
    if rest := len(words) - whole:
        sums = np.append(sums, np.einsum("j,j", words[whole:], keys[:rest]))
    return torch.from_numpy(sums)


@functools.cache
def _host_keys() -> NDArray[np.int64]:
    keys, spare = torch.empty(2, _ROW, dtype=torch.int64, device=CPU)
    return _keys(keys, spare).numpy()


def _count_words(buffer: torch.Tensor) -> int:
    return len(buffer) if len(buffer) % 4 else len(buffer) // 4


def _as_words(buffer: torch.Tensor) -> torch.Tensor:
    if buffer.numel() % 4:
        return buffer
    return (buffer.clone() if buffer.storage_offset() % 4 else buffer).view(torch.int32)


def _keys(keys: torch.Tensor, spare: torch.Tensor) -> torch.Tensor:
    """Hash each position, which leaves every random generator as it was."""
    shifted = spare[: len(keys)]
    torch.arange(1, len(keys) + 1, out=keys, device=keys.device)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        keys.mul_(multiplier)
        keys.bitwise_xor_(torch.bitwise_right_shift(keys, 29, out=shifted))
    return keys.bitwise_or_(1)
