"""Recipes: how a checkpoint gives the tensors of one weight, through casts and quantisation."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import attrs
import torch

from placement.errors import PlanError, StateError, unknown
from placement.policy.parameters import original_name
from placement.runtime.libraries import huggingface, wrappers
from placement.runtime.libraries.quantizers.base import Pairs
from placement.runtime.libraries.quantizers.registry import is_quantised, quantizer_of, shape_of
from placement.runtime.loading.weight_files import Entry, Loader, StoredWeights, open_weights
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.components import Components
from placement.runtime.modules.inventory import ComponentInventory, TensorRef


def _anchored(loader: Loader) -> Loader:
    """The working directory may change before the refill."""
    return loader if callable(loader) else Path(loader).expanduser().absolute()


@attrs.frozen(eq=False)
class WeightSource:
    """A component's loader."""

    name: str
    loader: Loader = attrs.field(converter=_anchored)
    variant: str | None = None

    def open(self) -> StoredWeights:
        return open_weights(self.loader, self.variant)


def sources_of(
    loaders: Mapping[str, Loader], components: Components, lazy: Mapping[str, WeightSource]
) -> dict[str, WeightSource]:
    """Each component's source: its entry in `loaders`, or else what `from_pretrained` found."""
    for name, loader in loaders.items():
        if components.roles.is_stranger(name, components):
            raise PlanError(unknown("component", name, components, " in loaders"))
        if not (callable(loader) or isinstance(loader, str | os.PathLike)):
            raise PlanError(f"loaders[{name!r}] must be a path or a callable.")
    return {**lazy, **{name: WeightSource(name, loader) for name, loader in loaders.items()}}


@attrs.frozen(eq=False)
class Recipe:
    """How one weight is read from its component's loader."""

    source: WeightSource
    ref: TensorRef
    key: str
    """The checkpoint's own key."""
    via: torch.dtype | None = None
    """A dtype that the weight went through on its way, and whose rounding it bears."""
    device: torch.device = CPU
    """Where it was quantised. Kernels differ in their last bit."""

    def entry(self, checkpoint: StoredWeights) -> Entry | None:
        return checkpoint.entries.get(self.key)

    def values(self, checkpoint: StoredWeights) -> dict[int, torch.Tensor]:
        """The value of each tensor of the weight that the checkpoint gives, by the tensor's id."""
        weight, entry = self.ref.tensor, self.entry(checkpoint)
        prefix = self.key.removesuffix(self.ref.key)

        def read(key: str) -> torch.Tensor | None:
            sibling = checkpoint.entries.get(prefix + key)
            return sibling.read() if sibling else None

        value = entry.read() if entry else None
        if value is not None and not is_quantised(value):
            value = value.to(self.via or value.dtype).to(self.device)
        pairs: Pairs = [(weight, value)]
        quantizer = quantizer_of(weight)
        if quantizer and quantizer.is_packed(weight):
            pairs = quantizer.reproduce(self.ref.holder, self.ref.key, weight, value, read)
        return {id(tensor): value for tensor, value in pairs if value is not None}


class KeyMatcher:
    """Finds a slot's key in a checkpoint, whatever injection and wrapping did to its name."""

    def __init__(self, component: ComponentInventory, checkpoint: StoredWeights) -> None:
        self._component, self._checkpoint = component, checkpoint
        renamed = huggingface.current_keys(component.roots[0], checkpoint.entries)
        keys = renamed | {key: key for key in checkpoint.entries}
        # optimum-quanto saves `weight._data` and no `weight`.
        keys |= {n.partition("._data")[0]: k.partition("._data")[0] for n, k in keys.items()}
        self._keys = {_original(name): key for name, key in keys.items()}
        self._slots: dict[int, list[TensorRef]] = {}
        for ref in component.refs:
            self._slots.setdefault(id(ref.tensor), []).append(ref)

    def find(self, ref: TensorRef) -> str | None:
        """Tied weights are saved under any one of their names."""
        names = [n for slot in self._slots[id(ref.tensor)] for n in self._component.paths(slot)]
        return next((self._keys[n] for n in map(_original, names) if n in self._keys), None)

    def require(self, ref: TensorRef) -> str:
        """The key of a weight that the checkpoint must hold, in a shape that fits."""
        name, key = self._component.name, self.find(ref)
        if key is None:
            raise StateError(
                f"{self._checkpoint.label}: has no key {_original(self._component.path(ref))!r}, "
                f"which {name!r} needs. Give the checkpoint that it was loaded from."
            )
        entry, weight = self._checkpoint.entries.get(key), ref.tensor
        shapes = (tuple(weight.shape), shape_of(weight))
        if entry and entry.shape not in shapes and not _has_added_tokens(ref, entry):
            raise StateError(
                f"{entry.source}: {key!r} has shape {list(entry.shape)}, and {name!r} needs "
                f"{list(shape_of(weight))}. Give the checkpoint that it was loaded from."
            )
        return key


def _original(name: str) -> str:
    return original_name(wrappers.original_name(name))


def _has_added_tokens(ref: TensorRef, entry: Entry) -> bool:
    shape = tuple(ref.tensor.shape)
    is_table = isinstance(ref.holder, torch.nn.Embedding)
    return is_table and shape[1:] == entry.shape[1:] and shape[0] > entry.shape[0]
