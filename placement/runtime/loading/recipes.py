"""Recipes: how a checkpoint gives the tensors of one weight, through casts and quantisation."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path

import attrs
import torch
from torch import nn

from placement.errors import PlanError, StateError, unknown
from placement.plan.parameters import original_name
from placement.plan.roles import Roles
from placement.runtime.libraries import huggingface, peft, wrappers
from placement.runtime.libraries.checkpoint_keys import Converters, current_keys
from placement.runtime.libraries.quantizers.base import Pairs
from placement.runtime.libraries.quantizers.registry import quantizer_of, shape_of
from placement.runtime.loading import weight_files
from placement.runtime.loading.weight_files import Entry, Loader, StoredWeights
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
    is_own: bool = False
    """Whether it is the component's place in the model's own folder."""
    library: str = "diffusers"
    """Whose choice among a folder's files to follow."""
    converters: Converters | None = None

    def for_model(self, root: nn.Module) -> WeightSource:
        """This loader, read as the model's own library would read it."""
        model = peft.base_model(root)
        if not huggingface.is_transformers(model):
            return self
        return attrs.evolve(self, library="transformers", converters=Converters.of(model))

    def is_in(self, folder: str | os.PathLike[str]) -> bool:
        """Whether a model that is saved to this folder may replace it."""
        if callable(self.loader):
            return False
        path = Path(self.loader)
        return Path(folder).resolve() == (path if path.is_dir() else path.parent).resolve()

    def open(self) -> StoredWeights:
        checkpoint = weight_files.open_weights(self.loader, self.variant, self.library)
        if not self.converters:
            return checkpoint
        return weight_files.converted(checkpoint, self.converters)


def loaders_by_name(
    loaders: Mapping[str, Loader], names: Collection[str], roles: Roles
) -> dict[str, Loader]:
    """Give the loader of each role to its one member that has none under its own name.

    A key that is both a name and a role, as `text_encoder` is, means the component. One that
    addresses no component is kept, for a component that is added later.
    """
    found = {}
    for key, loader in loaders.items():
        if roles.is_stranger(key, names):
            raise PlanError(unknown("component", key, names, " in loaders"))
        if not (callable(loader) or isinstance(loader, str | os.PathLike)):
            raise PlanError(f"loaders[{key!r}] must be a path or a callable.")
        members = roles.addressed(key, names)
        if key in names or not members:
            found[key] = loader
            continue
        members = [name for name in members if name not in loaders]
        if len(members) > 1:
            raise PlanError(
                f"loaders[{key!r}] is one checkpoint, and {' and '.join(map(repr, members))} have "
                "that role. Give each its loader by its name."
            )
        found |= dict.fromkeys(members, loader)
    return found


def sources_of(
    loaders: Mapping[str, Loader], components: Components, lazy: Mapping[str, WeightSource]
) -> dict[str, WeightSource]:
    """Each component's source: what `from_pretrained` chose, or else its entry in `loaders`."""
    given = loaders_by_name(loaders, components, components.roles)
    return {**{name: WeightSource(name, loader) for name, loader in given.items()}, **lazy}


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
    stamp: object = None
    """That of the only files that may give it. A first load has no fingerprint to be checked by."""

    def require_unchanged(self, checkpoint: StoredWeights) -> None:
        if self.stamp is not None and self.stamp != checkpoint.stamp:
            raise StateError(
                f"{checkpoint.label}: has changed since {self.source.name!r} was built from it, "
                "and before its weights were first read. Save to another folder, or call "
                "Placer.from_pretrained again to use the new weights."
            )

    def entry(self, checkpoint: StoredWeights) -> Entry | None:
        return checkpoint.entries.get(self.key)

    def values(self, checkpoint: StoredWeights) -> dict[int, torch.Tensor]:
        """The value of each tensor of the weight that the checkpoint gives, by the tensor's id."""
        self.require_unchanged(checkpoint)
        weight, entry = self.ref.tensor, self.entry(checkpoint)
        prefix = self.key.removesuffix(self.ref.key)

        def read(key: str) -> torch.Tensor | None:
            sibling = checkpoint.entries.get(prefix + key)
            return sibling.read() if sibling else None

        value = entry.read() if entry else None
        quantizer = quantizer_of(weight)
        is_packed = quantizer is not None and quantizer.is_packed(weight)
        if value is not None and value.is_floating_point() and not quantizer_of(value):
            # No quantiser takes plain fp8.
            as_stored = torch.float32 if is_packed and value.itemsize == 1 else value.dtype
            value = value.to(self.via or as_stored).to(self.device)
        pairs: Pairs = [(weight, value)]
        if quantizer and is_packed:
            pairs = quantizer.reproduce(self.ref.holder, self.ref.key, weight, value, read)
        return {id(tensor): value for tensor, value in pairs if value is not None}


class KeyMatcher:
    """Finds a slot's key in a checkpoint, whatever injection and wrapping did to its name."""

    def __init__(self, component: ComponentInventory, checkpoint: StoredWeights) -> None:
        self._component, self._checkpoint = component, checkpoint
        renamed = current_keys(component.roots[0], checkpoint.entries)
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

    def unused(self) -> dict[str, list[str]]:
        """Each key that no slot takes, with the names that it could have had in the model."""
        paths = {path for ref in self._component.refs for path in self._component.paths(ref)}
        used = {self._keys.get(_original(path)) for path in paths}
        names = {key: [key] for key in self._checkpoint.entries if key not in used}
        for name, key in self._keys.items():
            if key in names:
                names[key].append(name)
        return names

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
    is_table = isinstance(ref.holder, nn.Embedding)
    return is_table and shape[1:] == entry.shape[1:] and shape[0] > entry.shape[0]
