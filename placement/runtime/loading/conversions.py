"""A checkpoint as its model wants it: with scales beside their weights, and under its own keys."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping

import attrs
import torch

from placement.checkpoints import packings
from placement.errors import StateError, first_line
from placement.runtime.libraries.checkpoint_keys import Conversion, Converters
from placement.runtime.libraries.single_file.views import Arranged
from placement.runtime.loading.entries import Entry
from placement.runtime.loading.slices import joined
from placement.runtime.loading.weight_files import StoredWeights


def with_packings(checkpoint: StoredWeights, slots: Collection[str]) -> StoredWeights:
    """The checkpoint with each fp8 weight known as packed, and with its scale if it has one.

    `slots` has the names of the model's tensors. One that has slots for scales applies them itself.
    """
    stored = checkpoint.entries
    has_own_scales = any(name.endswith(packings.SCALES) for name in slots)
    scales = {} if has_own_scales else packings.find_scales(checkpoint.outlines)
    sidecars = packings.sidecars(stored, scales).difference(slots)
    entries = {}
    for key, entry in stored.items():
        if key in scales:
            scale = stored[scales[key]].flattened()
            entries[key] = Entry.of_packed(entry.shape, entry.stored_as, entry, scale)
        elif key not in sidecars:
            is_fp8 = packings.is_fp8(entry.stored_as)
            entries[key] = Entry.of_packed(entry.shape, entry.stored_as, entry) if is_fp8 else entry
    return attrs.evolve(checkpoint, entries=entries)


def rearranged(checkpoint: StoredWeights, weights: Mapping[str, Arranged]) -> StoredWeights:
    """The checkpoint with these weights, which are cut from its tensors, in their place."""
    entries = {}
    for name, weight in weights.items():
        parts = [(checkpoint.entries[view.key], view) for view in weight.views]
        if parts:
            entry = joined(weight.shape, parts)
        else:
            dtype = getattr(torch, packings.usual_dtype(checkpoint.outlines))
            zeros = functools.partial(torch.zeros, weight.shape, dtype=dtype, device="cpu")
            entry = Entry(checkpoint.label, weight.shape, dtype, zeros)
        if weight.finish is not None:
            read = functools.partial(_finished, weight.finish, entry)
            entry = Entry(entry.source, entry.shape, entry.dtype, read)
        entries[name] = entry
    return attrs.evolve(checkpoint, entries=entries)


def _finished(finish: Callable[[torch.Tensor], torch.Tensor], entry: Entry) -> torch.Tensor:
    return finish(entry.read())


def converted(checkpoint: StoredWeights, converters: Converters) -> StoredWeights:
    """The checkpoint with what transformers makes of its tensors in their place."""
    stored, entries = checkpoint.entries, dict(checkpoint.entries)

    def outline(key: str) -> torch.Tensor:
        return torch.empty(stored[key].shape, dtype=stored[key].dtype, device="meta")

    def read(conversion: Conversion, name: str) -> torch.Tensor:
        return conversion.run(lambda key: stored[key].read())[name]

    for conversion in converters.conversions(stored):
        first = next(iter(conversion.sources))
        # Under the model's own name, a callable's state dict has the model's own layout.
        if checkpoint.stamp is None and first == conversion.target:
            continue
        source = stored[first].source
        try:
            outlines = conversion.run(outline)
        except Exception as error:
            raise StateError(
                f"{source}: {first!r} and its like do not make {conversion.target!r} "
                f"({first_line(error)})."
            ) from None
        for key in conversion.sources:
            del entries[key]
        for name, made in outlines.items():
            reader = functools.partial(read, conversion, name)
            entries[name] = Entry(source, tuple(made.shape), made.dtype, reader)
    return attrs.evolve(checkpoint, entries=entries)
