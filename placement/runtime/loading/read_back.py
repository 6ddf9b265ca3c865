"""Reading released weights back one by one, for a script that uses them between phases."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
import torch
from torch import nn

from placement.checkpoints.weight_names import header_reader
from placement.errors import StateError
from placement.runtime.away import classes, on_host
from placement.runtime.away.absent import AbsentValue, value_of
from placement.runtime.loading.recipes import Recipe
from placement.runtime.loading.refill import Refill
from placement.runtime.loading.released import ReleasedSpan
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.fingerprint import fingerprints
from placement.runtime.memory.host import Fingerprint, HostMemory, is_unshared
from placement.runtime.memory.ram import has_room_for
from placement.runtime.memory.spans import Layout, Span, plain_mode


class ReadBack:
    """Marks one component's released tensors, and reads them from its checkpoint when asked.

    Any use brings a weight back to the host. It is released again once nothing refers to its memory
    and it has the fingerprint that it was read with. One that has changed stays, and is parked.
    """

    def __init__(
        self,
        records: Iterable[ReleasedSpan],
        home: torch.device,
        wait_for_copies: Callable[[], None],
    ) -> None:
        self.home, self.wait_for_copies = home, wait_for_copies
        self.back: dict[ReleasedWeight, None] = {}
        """The weights that have been read, and may yet be released again."""
        self._records = list(records)
        self._refill: Refill | None = None
        """The opened checkpoint, from the first read until `reset`."""
        self._weights: dict[Recipe, ReleasedWeight] = {}
        for record in self._records:
            weight = self._weights.setdefault(record.recipe, ReleasedWeight(self, record.recipe))
            weight.records.append(record)
        self._by_tensor = {id(weight.tensor): weight for weight in self._weights.values()}

    def mark(self) -> None:
        for weight in self._weights.values():
            weight.mark()

    @functools.cached_property
    def is_from_a_pickle(self) -> bool:
        """`torch.save` empties a file before it reads what it is to write, which may be in it."""
        sources = {record.recipe.source for record in self._records}
        labels = [source.open().label for source in sources if not callable(source.loader)]
        paths = [Path(label) for label in labels]
        return any(path.suffix != ".json" and not header_reader(path) for path in paths)

    def read(self, records: list[ReleasedSpan]) -> dict[ReleasedSpan, torch.Tensor]:
        """One weight's spans in new buffers, checked as a transition's refills are."""
        if self.back and not has_room_for(sum(record.span.nbytes for record in records)):
            raise StateError(
                f"{records[0].recipe.source.name!r}: its weights are being read from their "
                "checkpoint all at once, and do not fit in the free RAM. To save, save only the "
                "adapter, as with peft's get_peft_model_state_dict, and not the whole model."
            )
        if self._refill is None:
            self._refill = Refill(self._records, HostMemory(pinned_limit=0))
        try:
            return {record: self._refill.checked_bytes(record) for record in records}
        finally:
            self._refill.forget_last_weight()

    def bring_all(self, for_good: bool) -> None:
        """With `for_good`, they are not released again, as their files are about to go."""
        for weight in self._weights.values():
            weight.bring(holds=True)
        if for_good:
            self.back.clear()

    def bring_for_good(self, tensor: torch.Tensor) -> None:
        if weight := self._by_tensor.get(id(tensor)):
            weight.bring()
            self.back.pop(weight, None)

    def release_unused(self) -> None:
        for weight in list(self.back):
            if not weight.is_held and weight.is_unused():
                del self.back[weight]
                weight.release_if_unchanged()

    def reset(self) -> None:
        """No backward is still to come, and no raw address is in use."""
        self._refill = None
        for weight in self.back:
            weight.is_held = False
        self.release_unused()


class ReleasedWeight:
    """The spans of one weight, which has several if it is quantised. They come and go together."""

    def __init__(self, reader: ReadBack, recipe: Recipe) -> None:
        self.reader, self.tensor = reader, recipe.ref.tensor
        self.records: list[ReleasedSpan] = []
        self.is_held = False
        """Whether it stays until `reset`, for a use that its memory does not show."""
        self._buffers: dict[ReleasedSpan, torch.Tensor] = {}
        self._fingerprints: list[Fingerprint] = []
        self._shown = CPU
        """Its device while it is empty. A first parameter shows the card, for pipelines to read."""

    @property
    def is_gone(self) -> bool:
        return any(record.gone for record in self.records)

    def _layouts(self) -> dict[torch.Tensor, Layout]:
        """A wrapper is in no span, since its payload is."""
        members = [member for record in self.records for member in record.span.members]
        return {self.tensor: Layout.of(self.tensor)} | dict(members)

    def mark(self) -> None:
        for tensor, layout in self._layouts().items():
            _Member(self, tensor, layout).mark(tensor)

    def bring(self, holds: bool = False) -> None:
        self.is_held |= holds
        if not self.is_gone:
            return
        with plain_mode():
            self._shown = self.tensor.device
            self._buffers = self.reader.read(self.records)
            self._fingerprints = fingerprints(list(self._buffers.values()))
            self.reader.back[self] = None
            for record, buffer in self._buffers.items():
                for tensor, data in record.span.views(buffer):
                    spans.rebind(tensor, data)
                record.gone = False
            classes.unmark(self.tensor)
            answerer = on_host.OnHost(
                self.reader.home, {id(self.tensor)}, self.reader.wait_for_copies
            )
            answerer.shows_home = self._shown != CPU
            answerer.mark(self.tensor)

    def is_unused(self) -> bool:
        """A view that the script has kept could still be written to."""
        buffers = self._buffers.items()
        return all(is_unshared(each, beside=len(record.span.members)) for record, each in buffers)

    def release_if_unchanged(self) -> None:
        buffers, self._buffers = self._buffers, {}
        with plain_mode():
            is_in_place = all(_lies_in(record, buffer) for record, buffer in buffers.items())
            if not is_in_place or fingerprints(list(buffers.values())) != self._fingerprints:
                return
            for record in self.records:
                record.gone = True
                for tensor, layout in record.span.members:
                    place = self._shown if tensor is self.tensor else CPU
                    spans.rebind(tensor, torch.empty(0, dtype=layout.dtype, device=place))
            self.mark()

    def cast(self, dtype: torch.dtype, keeps_rounding: bool) -> bool:
        """Have a plain weight that was never loaded read in another dtype. Return if it can be.

        With `keeps_rounding`, the values are those that a cast of the loaded weight would give.
        """
        record, *others = self.records
        is_plain = classes.plain_class(self.tensor) in (torch.Tensor, nn.Parameter)
        is_alone = not others and len(record.span.members) == 1
        if not (is_plain and is_alone) or record.recipe.stamp is None:
            return False
        present = record.layout.dtype
        if keeps_rounding and present.itemsize < 4:
            if record.recipe.via not in (None, present):
                return False
            record.recipe = attrs.evolve(record.recipe, via=present)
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


def _lies_in(record: ReleasedSpan, buffer: torch.Tensor) -> bool:
    for tensor, layout in record.span.members:
        if tensor.untyped_storage() is not buffer.untyped_storage() or Layout.of(tensor) != layout:
            return False
    return True


class _Member(AbsentValue):
    """One tensor of a released weight. An alias that outlives the release reads the live tensor."""

    def __init__(self, weight: ReleasedWeight, tensor: torch.Tensor, layout: Layout) -> None:
        like = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
        super().__init__(like)
        self.weight, self._tensor = weight, tensor

    @property
    def _latest(self) -> ReleasedWeight:
        """The weight may have been refilled and released again since an alias was taken."""
        return released_weight(self._tensor) or self.weight

    @property
    def present(self) -> torch.Tensor | None:
        return None if self._latest.is_gone else self._tensor

    def bring(self, holds: bool) -> torch.Tensor:
        self._latest.bring(holds)
        return self._tensor

    def after_use(self) -> None:
        self._latest.reader.release_unused()

    def alias(self, dtype: torch.dtype) -> torch.Tensor:
        alias = super().alias(dtype)
        if self.weight.reader.is_from_a_pickle:
            self.bring(holds=True)
        return alias
