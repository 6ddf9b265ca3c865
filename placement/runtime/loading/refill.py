"""Refilling released spans, tensor by tensor, with values that are checked before they count."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Self

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from placement.errors import StateError, first_line
from placement.runtime.loading.entries import Entry
from placement.runtime.loading.pieces import READERS, PieceReader
from placement.runtime.loading.recipes import Recipe
from placement.runtime.loading.released import ReleasedSpan
from placement.runtime.memory import devices
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.fingerprint import fingerprints
from placement.runtime.memory.host import Fingerprint, HostMemory
from placement.runtime.memory.spans import Span
from placement.runtime.memory.transfers import StagedUploads
from placement.units import MIB, power_of_two

PROGRESS_FROM = 256 * MIB
_SMALLEST_STAGE, _LARGEST_STAGE = 16 * MIB, 64 * MIB


class Refill:
    """One transition's refills. Building it opens and checks every checkpoint, and moves nothing.

    Enter it around the calls of `fill`. Leaving frees the working memory, whatever happened.
    """

    def __init__(self, records: Sequence[ReleasedSpan], host: HostMemory) -> None:
        self._host = host
        sources = dict.fromkeys(record.recipe.source for record in records)
        self._checkpoints = {source: source.open() for source in sources}
        self.records = {record.span: record for record in records}
        self._largest = max((record.span.nbytes for record in records), default=0)
        self._total = sum(record.span.nbytes for record in records)
        self._uploads: dict[torch.device, StagedUploads] = {}
        self._last: tuple[Recipe, dict[int, torch.Tensor]] | None = None
        self._progress: Progress | None = None
        self._reader = PieceReader()
        for record in records:
            recipe = record.recipe
            recipe.require_unchanged(self._checkpoints[recipe.source])
            is_plain = record.leaf is recipe.ref.tensor
            if is_plain and recipe.entry(self._checkpoints[recipe.source]) is None:
                raise self._changed(recipe, "is missing")

    def __enter__(self) -> Self:
        self._reader = PieceReader(READERS)
        if self._total >= PROGRESS_FROM and sys.stderr.isatty():
            self._progress = Progress(
                TextColumn("Loading {task.description}", markup=False),
                BarColumn(),
                DownloadColumn(binary_units=True),
                TimeRemainingColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            names = ", ".join(source.name for source in self._checkpoints)
            self._task = self._progress.add_task(names, total=self._total)
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        self._uploads.clear()
        self._last = None
        if self._progress is not None:
            self._progress.stop()

    def fill(self, span: Span, buffer: torch.Tensor) -> None:
        """Write a span's values into `buffer`. If it `needs_check`, they do not count yet."""
        record = self.records[span]
        if entry := self.entry_of(record):
            self._fill_in_pieces(record, entry, buffer)
        else:
            self._fill_whole(record, buffer)
        if self._progress is not None:
            self._progress.advance(self._task, len(buffer))

    def entry_of(self, record: ReleasedSpan) -> Entry | None:
        """The entry that a span can be read from in pieces: its values, cast or not, in order."""
        recipe, layout = record.recipe, record.layout
        entry = recipe.copied_from(self._checkpoints[recipe.source]).get(id(record.leaf))
        if entry is None or entry.extents is None or entry.shape != layout.shape:
            return None
        like = torch.empty_strided(layout.shape, layout.stride, device="meta")
        return entry if like.is_contiguous() else None

    def _fill_in_pieces(self, record: ReleasedSpan, entry: Entry, buffer: torch.Tensor) -> None:
        """Such a weight is never whole in RAM on its way."""
        target = record.layout.over(buffer).view(-1)
        read = functools.partial(self._reader.read, entry, record.recipe.via)
        if buffer.is_cpu:
            read(target, 0)
        else:
            self._uploads_to(buffer.device).upload_from(target, read)

    def _fill_whole(self, record: ReleasedSpan, buffer: torch.Tensor) -> None:
        recipe = record.recipe
        value = self._values(recipe).pop(id(record.leaf), None)
        if value is None or value.shape != record.layout.shape:
            raise self._changed(recipe, "is missing" if value is None else "has another shape")
        target = record.layout.over(buffer)
        if buffer.is_cpu or not value.is_cpu:
            target.copy_(value)
        elif target.is_contiguous():
            self._uploads_to(buffer.device).upload(target, value.contiguous())
        else:
            laid_out = torch.empty_like(buffer, device=CPU)
            record.layout.over(laid_out).copy_(value)
            self._uploads_to(buffer.device).upload(buffer, laid_out)

    def checked_bytes(self, record: ReleasedSpan) -> torch.Tensor:
        """A span's values in a new buffer on the host, for use outside a transition."""
        self.records[record.span] = record  # A cast gives it another span.
        buffer = torch.empty(record.span.nbytes, dtype=torch.uint8, device=CPU)
        self.fill(record.span, buffer)
        if self.needs_check(record.span):
            self.check(record.span, fingerprints([buffer])[0])
            record.stamp = self._checkpoints[record.recipe.source].stamp
        return buffer

    def is_unchanged(self, record: ReleasedSpan) -> bool:
        """Whether the files are the very ones that are known to give this span."""
        stamp = self._checkpoints[record.recipe.source].stamp
        return record.fingerprint is None or (stamp is not None and stamp == record.stamp)

    def forget_last_weight(self) -> None:
        """For use outside a transition, where the same weight may be asked for again."""
        self._last = None

    def needs_check(self, span: Span) -> bool:
        """A first load has nothing to be compared with."""
        return self.records[span].fingerprint is not None

    def check(self, span: Span, fingerprint: Fingerprint) -> None:
        record = self.records[span]
        if fingerprint != record.fingerprint:
            raise self._changed(record.recipe, "has other values")

    def _uploads_to(self, device: torch.device) -> StagedUploads:
        if device not in self._uploads:
            size = min(max(self._largest // 2, _SMALLEST_STAGE), _LARGEST_STAGE, self._total)
            self._uploads[device] = StagedUploads(device, power_of_two(size), self._host)
        return self._uploads[device]

    def _values(self, recipe: Recipe) -> dict[int, torch.Tensor]:
        # The spans of one quantised weight come in a row, and it is quantised once for them all.
        if self._last is None or self._last[0] is not recipe:
            self._last = None
            try:
                self._last = (recipe, recipe.values(self._checkpoints[recipe.source]))
            except Exception as error:
                if isinstance(error, StateError) or devices.is_out_of_memory(error):
                    raise
                raise self._changed(recipe, f"cannot be used ({first_line(error)})") from error
        return self._last[1]

    def _changed(self, recipe: Recipe, cause: str) -> StateError:
        checkpoint = self._checkpoints[recipe.source]
        entry = recipe.entry(checkpoint)
        return StateError(
            f"{entry.source if entry else checkpoint.label}: {recipe.key!r} {cause}, so the "
            f"checkpoint has changed since {recipe.source.name!r} was released. Put it back."
        )
