"""Fingerprints of bytes, computed where the bytes are.

A write through `.data` leaves no trace in a version counter, so only the values can prove that a
copy is current. Each row of 32-bit words is widened to 64 bits, multiplied by odd pseudo-random
keys and summed. Any change to one word changes the sum. Summing 64-bit words instead would miss
two sign flips, and `torch.hash_tensor` misses swaps.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.profiler import record_function

from placement.runtime.memory.devices import is_out_of_memory

Fingerprint = tuple[int, ...]

_ROW = 1 << 16
# Keys 0.5 MiB, products 2.5 MiB, small tensors stacked 0.5 MiB, sums 0.25 MiB: under 4 MiB.
_PRODUCTS = 5 * _ROW
_STACKED = 2 * _ROW
_SUMS = 1 << 15


def fingerprints(buffers: Sequence[torch.Tensor]) -> list[Fingerprint]:
    """Fingerprint byte tensors. The result is the same on every device."""
    results: list[Fingerprint] = [()] * len(buffers)
    for device in {buffer.device for buffer in buffers}:
        indices = [i for i, b in enumerate(buffers) if b.device == device and b.numel()]
        if indices:
            sums = Scratch(device, sum(buffers[i].numel() for i in indices))
            for index, result in zip(indices, sums([buffers[i] for i in indices]), strict=True):
                results[index] = result
    return results


def fingerprints_if_room(buffers: Sequence[torch.Tensor]) -> list[Fingerprint] | None:
    """As `fingerprints`, or `None` if a device has no room for the scratch."""
    try:
        return fingerprints(buffers)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return None


class Scratch:
    """The working memory for fingerprints of up to `nbytes` on one device. Call it with buffers.

    Sums collect on the device, and are read in one go when there is no room for more. Between
    calls nothing is pending, so one scratch serves any number of them.
    """

    def __init__(self, device: torch.device, nbytes: int) -> None:
        def words(limit: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.empty(min(limit, max(nbytes, 1)), dtype=dtype, device=device)

        self._products = words(_PRODUCTS)
        self._stacked = words(_STACKED, torch.int32)
        self._sums = words(_SUMS)
        self._keys = _keys(words(_ROW), self._products)
        self._used = 0
        self._read: list[int] = []

    def __call__(self, buffers: Sequence[torch.Tensor]) -> list[Fingerprint]:
        owners: list[int] = []
        small: dict[int, list[tuple[int, torch.Tensor]]] = {}
        for index, buffer in enumerate(buffers):
            words = _as_words(buffer)
            whole = words.numel() // _ROW * _ROW
            for chunk in words[:whole].split(_PRODUCTS) if whole else ():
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
        results: list[list[int]] = [[] for _ in buffers]
        for index, value in zip(owners, self._read, strict=True):
            results[index].append(value)
        self._read = []
        return [tuple(result) for result in results]

    def _add(self, rows: torch.Tensor) -> int:
        for part in rows.split(len(self._sums)):
            if self._used + len(part) > len(self._sums):
                self._flush()
            products = self._products[: part.numel()].view(part.shape)
            if part.is_cpu:  # The CPU would widen into a temporary of its own.
                products.copy_(part).mul_(self._keys[: part.shape[1]])
            else:
                torch.mul(part, self._keys[: part.shape[1]], out=products)
            torch.sum(products, 1, out=self._sums[self._used : self._used + len(part)])
            self._used += len(part)
        return len(rows)

    def _flush(self) -> None:
        with record_function("placement.wait for fingerprints"):
            self._read += self._sums[: self._used].tolist()
        self._used = 0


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
