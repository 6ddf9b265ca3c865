"""Reading streamed blocks from their checkpoint, one block ahead of their upload.

Two sets of pinned buffers take turns: threads fill one from the file while the other goes up. The
threads belong to one block's read and end with it, so none is ever left waiting. They touch no
stream and no live weight.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from placement.plan.streaming import STAGES, stage_sizes
from placement.runtime.loading.entries import Entry
from placement.runtime.loading.pieces import READERS, PieceReader
from placement.runtime.loading.refill import Refill
from placement.runtime.loading.released import ReleasedSpan
from placement.runtime.memory.host import HostMemory, aligned
from placement.runtime.memory.spans import plain_mode
from placement.runtime.memory.transfers import Events


class DiskRegion:
    """The released spans of one block, laid end to end as they are in the device's buffer."""

    def __init__(self, records: Sequence[ReleasedSpan]) -> None:
        self.offsets: dict[ReleasedSpan, int] = {}
        self.nbytes = 0
        for record in records:
            self.offsets[record] = aligned(self.nbytes)
            self.nbytes = self.offsets[record] + record.span.nbytes


class _BlockRead(threading.Thread):
    """One region on its way from its files into `chunks`, which stand end to end."""

    def __init__(self, region: DiskRegion, chunks: list[torch.Tensor], refill: Refill) -> None:
        super().__init__(name="placement reader")
        self.region, self.chunks = region, chunks
        self.error: Exception | None = None
        self._refill = refill
        self._is_wanted = True
        self._writing = threading.Lock()

    def run(self) -> None:
        with self._writing, plain_mode():
            try:
                if self._is_wanted:
                    self._read()
            except Exception as error:
                self.error = error

    def cancel(self) -> None:
        """Once this returns, nothing more is written. Ctrl-C may have cut `start` short."""
        self._is_wanted = False
        with self._writing:
            pass
        if self.is_alive():
            self.join()

    def _read(self) -> None:
        direct = {}
        for record in self.region.offsets:
            entry = self._refill.entry_of(record)
            if entry is not None and self._refill.is_unchanged(record):
                direct[record] = entry
            elif self._is_wanted:
                self._refill.forget_last_weight()
                values = self._refill.checked_bytes(record)
                for chunk in range(len(self.chunks)):
                    for first, target in self._overlap(record, chunk):
                        target.copy_(values[first : first + len(target)])
        with ThreadPoolExecutor(READERS, self.name) as pool:
            chunks = range(len(self.chunks))
            for done in [pool.submit(self._read_chunk, chunk, direct) for chunk in chunks]:
                done.result()

    def _read_chunk(self, chunk: int, entries: dict[ReleasedSpan, Entry]) -> None:
        if not self._is_wanted:
            return
        reader = PieceReader()
        for record, entry in entries.items():
            dtype = record.layout.dtype
            for first, target in self._overlap(record, chunk):
                reader.read(entry, record.recipe.via, target.view(dtype), first // dtype.itemsize)

    def _overlap(self, record: ReleasedSpan, chunk: int) -> Iterator[tuple[int, torch.Tensor]]:
        """The part of a chunk that holds some of a span, after where in the span that begins."""
        start = self.region.offsets[record] - chunk * len(self.chunks[0])
        first, end = max(start, 0), min(start + record.span.nbytes, len(self.chunks[chunk]))
        if first < end:
            yield first - start, self.chunks[chunk][first:end]


class ReadAhead:
    """Brings one component's regions from the disk. At most one read is under way.

    After each `take`, the caller uploads what it got and then calls `note_upload`. See
    [Note: streams and events]: a buffer is not written again until its upload is done.
    """

    def __init__(
        self, records: Sequence[ReleasedSpan], device: torch.device, host: HostMemory
    ) -> None:
        self._records, self._host = records, host
        self._refill: Refill | None = None
        """The opened checkpoint. It is opened again after an error, as it may be back."""
        self._stages: list[list[torch.Tensor]] = [[] for _ in range(STAGES)]
        self._uploaded = Events(device)
        self._turn = 0
        """The stage that the next read fills, or that the present one is filling."""
        self._read: _BlockRead | None = None

    def start(self, region: DiskRegion) -> _BlockRead:
        """Begin to read a region, unless that has begun. Any other read was a wrong guess."""
        if self._read is not None and self._read.region is region:
            return self._read
        self.stop()
        if self._refill is None:
            self._refill = Refill(self._records, self._host)
        self._uploaded.synchronize(self._turn)
        self._read = _BlockRead(region, self._chunks_for(region.nbytes), self._refill)
        self._read.start()
        return self._read

    def _chunks_for(self, nbytes: int) -> list[torch.Tensor]:
        stage, sizes = self._stages[self._turn], stage_sizes(nbytes)
        if stage and len(stage[0]) < sizes[0]:
            stage.clear()
        size = len(stage[0]) if stage else sizes[0]
        while len(stage) * size < nbytes:
            stage.append(self._host.scratch(size))
        return [stage[start // size][: nbytes - start] for start in range(0, nbytes, size)]

    def take(self, region: DiskRegion) -> list[tuple[int, torch.Tensor]]:
        """Wait for a region's bytes. Each piece comes after its offset in the region."""
        read = self.start(region)
        with torch.profiler.record_function("placement.wait for the disk"):
            read.join()
        self._read = None
        if read.error is not None:
            self._refill = None
            raise read.error
        self._turn = (self._turn + 1) % STAGES
        return [(index * len(read.chunks[0]), chunk) for index, chunk in enumerate(read.chunks)]

    def note_upload(self, stream: torch.Stream) -> None:
        """What the last `take` gave has been queued on this stream."""
        self._uploaded.record((self._turn - 1) % STAGES, stream)

    def stop(self) -> None:
        if self._read is not None:
            self._read.cancel()
            self._read = None

    def close(self) -> None:
        """Free the buffers. No upload from them may be under way."""
        self.stop()
        self._refill = None
        for stage in self._stages:
            stage.clear()
