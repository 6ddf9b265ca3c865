"""Reading one released weight back, because a script uses it outside the phases that load it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from placement.runtime.away import classes, on_host
from placement.runtime.away.absent import AbsentValue, value_of
from placement.runtime.loading.recipes import Recipe
from placement.runtime.loading.refill import Refill
from placement.runtime.loading.released import ReleasedSpan
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.fingerprint import fingerprints
from placement.runtime.memory.host import HostMemory, is_unshared
from placement.runtime.memory.spans import Layout, Span, plain_mode


class ReadBack:
    """Marks one component's released tensors, and reads them from its checkpoint when asked.

    A weight that is only read stays released. One that is viewed or written is back on the host.
    `rest` releases those again that turn out to be unchanged, and the others are then parked.
    """

    def __init__(self, records: Iterable[ReleasedSpan], home: torch.device) -> None:
        self.home = home
        self._records = list(records)
        self._refill: Refill | None = None
        """The opened checkpoint, from the first read until `rest`."""
        self._weights: dict[Recipe, ReleasedWeight] = {}
        for record in self._records:
            weight = self._weights.setdefault(record.recipe, ReleasedWeight(self, record.recipe))
            weight.records.append(record)

    def mark(self) -> None:
        for weight in self._weights.values():
            weight.mark()

    def read(self, record: ReleasedSpan) -> torch.Tensor:
        """A span's bytes in a new buffer, checked as a transition's refill is."""
        if self._refill is None:
            self._refill = Refill(self._records, HostMemory(pinned_limit=0))
        buffer = torch.empty(record.span.nbytes, dtype=torch.uint8, device=CPU)
        self._refill.records[record.span] = record
        self._refill.fill(record.span, buffer)
        if self._refill.needs_check(record.span):
            self._refill.check(record.span, fingerprints([buffer])[0])
        return buffer

    def bring_all(self, for_good: bool) -> None:
        """With `for_good`, `rest` does not release them again, as their files are about to go."""
        for weight in self._weights.values():
            weight.bring()
        if for_good:
            self._weights = {}

    def rest(self) -> None:
        self._refill = None
        for weight in self._weights.values():
            weight.release_if_unchanged()


class ReleasedWeight:
    """The spans of one weight, which has several if it is quantised. They come and go together."""

    def __init__(self, reader: ReadBack, recipe: Recipe) -> None:
        self.reader, self.tensor = reader, recipe.ref.tensor
        self.records: list[ReleasedSpan] = []
        self._brought: dict[ReleasedSpan, torch.Tensor] = {}
        """The buffer of each span that is back."""

    @property
    def is_gone(self) -> bool:
        return any(record.gone for record in self.records)

    @property
    def is_plain(self) -> bool:
        """Whether it is one ordinary tensor, which can be read without bringing it back."""
        is_ordinary = classes.plain_class(self.tensor) in (torch.Tensor, torch.nn.Parameter)
        return is_ordinary and len(self.records) == len(self.records[0].span.members) == 1

    def _layouts(self) -> dict[torch.Tensor, Layout]:
        """A wrapper is in no span, since its payload is."""
        members = [member for record in self.records for member in record.span.members]
        return {self.tensor: Layout.of(self.tensor)} | dict(members)

    def mark(self) -> None:
        for tensor, layout in self._layouts().items():
            _Member(self, tensor, layout).mark(tensor)

    def bring(self, values: torch.Tensor | None = None, is_written: bool = False) -> None:
        """Put it back on the host. `values` are those of a plain weight that was just read."""
        if not self.is_gone:
            return
        with plain_mode():
            if values is None:
                buffers = {record: self.reader.read(record) for record in self.records}
            else:
                buffers = {self.records[0]: spans.raw_bytes(values.untyped_storage())}
            for record, buffer in buffers.items():
                if record.fingerprint is None and not is_written:
                    record.fingerprint = fingerprints([buffer])[0]
                # A first parameter shows the card even while it is empty, for pipelines to read.
                buffers[record] = buffer = buffer.to(record.leaf.device)
                for tensor, data in record.span.views(buffer):
                    spans.rebind(tensor, data)
                record.gone = False
            self._brought = buffers
            for tensor in self._layouts():
                classes.unmark(tensor)
            if self.is_plain:
                on_host.OnHost(self.reader.home, {id(self.tensor)}).mark(self.tensor)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        was_gone = self.is_gone
        self.bring()
        try:
            yield
        finally:
            if was_gone:
                self.release_if_unchanged()

    def release_if_unchanged(self) -> None:
        with plain_mode():
            brought, self._brought = self._brought, {}
            if not brought or not all(_is_as_read(*pair) for pair in brought.items()):
                return
            for record in self.records:
                record.gone = True
                for tensor, layout in record.span.members:
                    spans.rebind(tensor, torch.empty(0, dtype=layout.dtype, device=tensor.device))
            self.mark()

    def cast(self, dtype: torch.dtype) -> bool:
        """Have a weight that was never loaded read in another dtype. Return whether it is one."""
        record = self.records[0]
        if not self.is_plain or record.fingerprint is not None:
            return False
        with plain_mode():
            record.layout = record.layout._replace(dtype=dtype)
            nbytes = record.span.nbytes // self.tensor.itemsize * dtype.itemsize
            record.span = Span([(self.tensor, record.layout)], nbytes)
            spans.rebind(self.tensor, self.tensor.data.to(dtype))
            self.mark()
        return True


def released_weight(tensor: torch.Tensor) -> ReleasedWeight | None:
    """The weight that this is, or is a part of, if that is released now."""
    value = value_of(tensor)
    return value.weight if isinstance(value, _Member) else None


def _is_as_read(record: ReleasedSpan, buffer: torch.Tensor) -> bool:
    """A view that the script has kept could still be written to, so it keeps the weight here."""
    members = record.span.members
    is_in_place = all(
        tensor.untyped_storage() is buffer.untyped_storage() and Layout.of(tensor) == layout
        for tensor, layout in members
    )
    is_alone = is_unshared(buffer, beside=len(members))
    return is_in_place and is_alone and fingerprints([buffer])[0] == record.fingerprint


class _Member(AbsentValue):
    """One tensor of a released weight. An alias that outlives the release reads the live tensor."""

    def __init__(self, weight: ReleasedWeight, tensor: torch.Tensor, layout: Layout) -> None:
        like = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
        super().__init__(like, weight.reader.home)
        self.weight, self._tensor = weight, tensor

    @property
    def _latest(self) -> ReleasedWeight:
        """The weight may have been refilled and released again since an alias was taken."""
        return released_weight(self._tensor) or self.weight

    @property
    def kept(self) -> torch.Tensor | None:
        return None if self._latest.is_gone else self._tensor

    def read(self) -> torch.Tensor:
        weight = self._latest
        if not weight.is_plain:
            weight.bring()
            return self._tensor
        with plain_mode():
            if not weight.is_gone:
                on_host.settle([self._tensor])
                return self._tensor.detach()
            record = weight.records[0]
            return record.layout.over(weight.reader.read(record))

    def keep(self, value: torch.Tensor, is_written: bool) -> torch.Tensor:
        weight = self._latest
        weight.bring(value if weight.is_plain else None, is_written)
        return self._tensor
