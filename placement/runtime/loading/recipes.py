"""Recipes: how a checkpoint gives the tensors of one weight, through casts and quantisation."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import attrs
import torch
from torch import nn

from placement.checkpoints import packings
from placement.checkpoints.weight_names import is_checkpoint
from placement.errors import PlanError, StateError, unknown
from placement.plan.config import PlanConfig
from placement.plan.parameters import original_name
from placement.plan.roles import Roles
from placement.runtime.libraries import huggingface, peft, wrappers
from placement.runtime.libraries.checkpoint_keys import Converters, current_keys
from placement.runtime.libraries.quantizers.base import Pairs
from placement.runtime.libraries.quantizers.packed import PackedWeight
from placement.runtime.libraries.quantizers.registry import quantizer_of, shape_of
from placement.runtime.libraries.single_file.layouts import Layouts
from placement.runtime.libraries.single_file.views import Arranged
from placement.runtime.loading import conversions, weight_files
from placement.runtime.loading.entries import Entry
from placement.runtime.loading.weight_files import Loader, StoredWeights
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.components import Components
from placement.runtime.modules.inventory import ComponentInventory, TensorRef

_SAVED_AS = ("diffusion_pytorch_model", "model", "pytorch_model")
"""How the names of the files begin that `save_pretrained` writes or deletes."""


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
    layouts: Layouts | None = None
    """For a single file, whose keys may be the maker's or ComfyUI's."""
    slots: frozenset[str] = frozenset()
    """The names of the model's tensors."""
    _arrangements: dict[object, dict[str, Arranged] | None] = attrs.field(factory=dict)
    """What `layouts` made of the file, which takes a moment. Copies of this source share it."""

    def for_model(self, root: nn.Module) -> WeightSource:
        """This loader, read as the model's own library would read it."""
        model = peft.base_model(root)
        is_file = not callable(self.loader) and is_checkpoint(str(self.loader))
        tensors = [*model.named_parameters(), *model.named_buffers()]
        source = attrs.evolve(
            self,
            layouts=Layouts.of(model) if is_file else None,
            slots=frozenset(_original(name) for name, _ in tensors),
        )
        if not huggingface.is_transformers(model):
            return source
        return attrs.evolve(source, library="transformers", converters=Converters.of(model))

    @functools.cached_property
    def is_read_in_place(self) -> bool:
        """Whether a tensor can be read from its files without the rest."""
        if callable(self.loader):
            return False
        entries = weight_files.open_weights(self.loader, self.variant, self.library).entries
        return any(entry.extents or entry.packed for entry in entries.values())

    def is_in(self, folder: str | os.PathLike[str]) -> bool:
        """Whether a model that is saved to this folder may replace it."""
        if callable(self.loader):
            return False
        path = Path(self.loader)
        if not (path.is_dir() or path.name.startswith(_SAVED_AS)):
            return False
        return Path(folder).resolve() == (path if path.is_dir() else path.parent).resolve()

    def open(self, is_first_load: bool = False) -> StoredWeights:
        checkpoint = weight_files.open_weights(self.loader, self.variant, self.library)
        if is_first_load:  # Later, a model that a library has quantised may take such a file.
            packings.refuse_other_packings(checkpoint.label, checkpoint.outlines)
        checkpoint = conversions.with_packings(checkpoint, self.slots)
        if self.layouts and (weights := self._arrangement(self.layouts, checkpoint)):
            checkpoint = conversions.rearranged(checkpoint, weights)
        if self.converters:
            checkpoint = conversions.converted(checkpoint, self.converters)
        return checkpoint

    def _arrangement(
        self, layouts: Layouts, checkpoint: StoredWeights
    ) -> dict[str, Arranged] | None:
        """`None` if the keys are the model's own."""
        key = (checkpoint.stamp, self.slots)
        if key not in self._arrangements:
            shapes = {key: entry.shape for key, entry in checkpoint.entries.items()}
            try:
                self._arrangements[key] = layouts.arrange(shapes, checkpoint.gguf_architecture)
            except StateError as error:
                raise StateError(f"{checkpoint.label}: {error}") from None
        return self._arrangements[key]


def loaders_by_name(
    loaders: Mapping[str, Loader], names: Collection[str], roles: Roles
) -> dict[str, Loader]:
    """A key that addresses no component is kept, for a component that is added later."""
    for key, loader in loaders.items():
        if roles.is_stranger(key, names):
            raise PlanError(unknown("component", key, names, " in loaders"))
        if not (callable(loader) or isinstance(loader, str | os.PathLike)):
            raise PlanError(f"loaders[{key!r}] must be a path or a callable.")
    return {name: loaders[key] for name, key in roles.one_each(loaders, names, "loaders").items()}


def sources_of(
    plan: PlanConfig,
    loaders: Mapping[str, Loader],
    components: Components,
    lazy: Mapping[str, WeightSource],
) -> dict[str, WeightSource]:
    """Each component's source: what `from_pretrained` chose, its loader, or else its file."""
    files = plan.roles.one_each(plan.files, components, "files")
    given: dict[str, Loader] = {name: plan.files[key] for name, key in files.items()}
    given |= loaders_by_name(loaders, components, components.roles)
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
                "and has weights that are yet to be read. Leave it alone during a run, or call "
                "Placer.from_pretrained again to use the new weights."
            )

    def entry(self, checkpoint: StoredWeights) -> Entry | None:
        return checkpoint.entries.get(self.key)

    def copied_from(self, checkpoint: StoredWeights) -> dict[int, Entry]:
        """The entry whose values, cast or not, are those of each tensor of the weight, by its id.

        A weight that a library has quantised has none.
        """
        weight, entry = self.ref.tensor, self.entry(checkpoint)
        if entry is None:
            return {}
        if isinstance(weight, PackedWeight):
            if entry.packed is None or entry.packed.packing != weight.form.packing:
                return {}
            pairs = [(weight.qdata, entry.packed.qdata), (weight.scale, entry.packed.scale)]
            return {id(tensor): part for tensor, part in pairs if part is not None}
        if _is_gguf_of_diffusers(weight):
            return {id(weight): entry.packed.qdata} if entry.packed else {}
        return {} if quantizer_of(weight) else {id(weight): entry}

    def values(self, checkpoint: StoredWeights) -> dict[int, torch.Tensor]:
        """The value of each tensor of the weight that the checkpoint gives, by the tensor's id."""
        self.require_unchanged(checkpoint)
        weight, entry = self.ref.tensor, self.entry(checkpoint)
        if isinstance(weight, PackedWeight) or _is_gguf_of_diffusers(weight):
            return {key: part.read() for key, part in self.copied_from(checkpoint).items()}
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
        shapes = (tuple(weight.shape), shape_of(weight), getattr(weight, "quant_shape", None))
        if entry and entry.shape not in shapes and not _has_added_tokens(ref, entry):
            raise StateError(
                f"{entry.source}: {key!r} has shape {list(entry.shape)}, and {name!r} needs "
                f"{list(shape_of(weight))}. Give the checkpoint that it was loaded from."
            )
        return key


def _is_gguf_of_diffusers(weight: torch.Tensor) -> bool:
    """Its `from_single_file` gives a GGUF weight as a Parameter that holds the blocks' bytes."""
    return hasattr(weight, "quant_shape")


def _original(name: str) -> str:
    return original_name(wrappers.original_name(name))


def _has_added_tokens(ref: TensorRef, entry: Entry) -> bool:
    shape = tuple(ref.tensor.shape)
    is_table = isinstance(ref.holder, nn.Embedding)
    return is_table and shape[1:] == entry.shape[1:] and shape[0] > entry.shape[0]
