"""From a component that was built on the meta device to one that is released."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping

import attrs
import torch
from torch import nn

from placement.checkpoints import packings
from placement.errors import StateError
from placement.runtime.libraries import huggingface, torch_private
from placement.runtime.libraries.quantizers.packed import PackedWeight
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.libraries.quantizers.unpacking import gguf_kernel
from placement.runtime.loading.entries import Entry
from placement.runtime.loading.recipes import KeyMatcher, Recipe, WeightSource
from placement.runtime.loading.released import ReleasedSpan, add_guards
from placement.runtime.loading.unused import refuse_unused
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.inventory import ComponentInventory, TensorRef, scan
from placement.runtime.prepare.dtypes import filters
from placement.runtime.prepare.packing import keep_packed


class EmptyComponent:
    """Takes a component with no weights through two steps, between which it may be quantised.

    That happens on the meta device too, and gives each layer its final form. Its first load is then
    an ordinary refill, which quantises one tensor at a time.
    """

    def __init__(self, component: ComponentInventory, source: WeightSource) -> None:
        self._component, self._source = component, source
        self._checkpoint = source.open(is_first_load=True)
        self._dtypes: dict[str, torch.dtype] = {}
        """What each tensor of the checkpoint is cast to, by its key."""
        self._saved = set(component.roots[0].state_dict())

    def cast(self, wanted: Mapping[int, torch.dtype], learning: Collection[int]) -> None:
        """Check the checkpoint, and give each parameter the plan's dtype or else the file's.

        One that the file has packed stays so, unless its id is in `learning`.
        """
        component, root = self._component, self._component.roots[0]
        keys = KeyMatcher(component, self._checkpoint)
        stored = [(ref, keys.require(ref)) for ref in self._stored(component, keys)]
        entries = {key: self._checkpoint.entries[key] for _, key in stored}
        refuse_unused(root, self._source, self._checkpoint, keys.unused())
        kept = {fp16: huggingface.kept_in_fp32(root, fp16) for fp16 in (False, True)}
        dtypes_of_others = {wanted.get(id(ref.tensor)) for ref in component.parameters}
        usual = _dtype_beside_packed(entries)
        for ref, key in stored:
            tensor, entry = ref.tensor, entries[key]
            if entry.shape != tuple(tensor.shape):
                raise StateError(f"{entry.source}: {key!r} does not fit the component's config.")
            if ref.kind == "buffer":
                continue
            if tensor.is_floating_point() and not _can_be_unpacked(entry):
                raise StateError(
                    f"{entry.source}: {key!r} is packed as {entry.stored_as}, which cannot be "
                    "read. Give a checkpoint in 16 or 32 bits, in fp8, or in GGUF's Q2_K to Q8_0."
                )
            in_file = usual if usual and tensor.is_floating_point() else entry.dtype
            is_fp16 = in_file == torch.float16 or torch.float16 in dtypes_of_others
            unplanned = tensor.dtype if kept[is_fp16](component.path(ref)) else in_file
            dtype = self._dtypes.setdefault(key, wanted.get(id(tensor), unplanned))
            tensor.data = tensor.data.to(dtype)
        for ref in filters(component):
            ref.tensor.data = ref.tensor.data.to(wanted.get(id(ref.tensor), ref.tensor.dtype))
        keep_packed(component, [(ref, entries[key]) for ref, key in stored], learning)

    def release(self, quantizing_on: torch.device) -> None:
        """Replace what the checkpoint holds by released tensors."""
        name, roots = self._component.name, self._component.roots
        component = scan(name, roots)
        keys = KeyMatcher(component, self._checkpoint)
        plain: dict[int, ReleasedSpan] = {}
        packed: dict[int, list[ReleasedSpan]] = {}
        for ref in self._stored(component, keys):
            recipe = Recipe(self._source, ref, keys.require(ref), stamp=self._checkpoint.stamp)
            if quantizer_of(ref.tensor):
                if not isinstance(ref.tensor, PackedWeight):
                    recipe = attrs.evolve(
                        recipe, via=self._dtypes[recipe.key], device=quantizing_on
                    )
                if id(ref.tensor) not in packed:
                    packed[id(ref.tensor)] = list(_release_quantized(ref, recipe))
                continue
            if id(ref.tensor) not in plain:
                plain[id(ref.tensor)] = _release_plain(ref, recipe)
            ref.slots[ref.key] = plain[id(ref.tensor)].leaf
        add_guards([scan(name, roots)], [*plain.values(), *itertools.chain(*packed.values())])

    def _stored(self, component: ComponentInventory, keys: KeyMatcher) -> list[TensorRef]:
        """A buffer that the model does not save keeps its computed value, whatever the file has."""
        stored = list(component.parameters)
        for ref in component.others:
            if ref.kind == "buffer" and component.path(ref) in self._saved and keys.find(ref):
                stored.append(ref)
        return stored


def _dtype_beside_packed(entries: Mapping[str, Entry]) -> torch.dtype | None:
    """The one dtype that a model computes in if its file has packed weights, and mixes the rest."""
    if not any(entry.packed for entry in entries.values()):
        return None
    outlines = {key: (entry.stored_as, entry.shape) for key, entry in entries.items()}
    dtype: torch.dtype = getattr(torch, packings.usual_dtype(outlines))
    return dtype


def _can_be_unpacked(entry: Entry) -> bool:
    if packings.is_gguf(entry.stored_as):
        return gguf_kernel(entry.stored_as) is not None
    return entry.dtype.is_floating_point


def _release_plain(ref: TensorRef, recipe: Recipe) -> ReleasedSpan:
    old = ref.tensor
    new = torch.empty(0, dtype=old.dtype, device=CPU)
    if ref.kind != "buffer":
        new = nn.Parameter(new, old.requires_grad)
        vars(new).update(vars(old))
    layout = spans.Layout.of(torch.empty(old.shape, dtype=old.dtype, device="meta"))
    span = spans.Span([(new, layout)], old.nbytes)
    recipe = attrs.evolve(recipe, ref=ref._replace(tensor=new))
    return ReleasedSpan(span, recipe, new, layout, None, gone=True)


def _release_quantized(ref: TensorRef, recipe: Recipe) -> Iterator[ReleasedSpan]:
    """The library has put its tensors in objects of its own, so each is emptied where it is."""
    parts = [part.tensor for part in scan("", [ref.holder]).others if part.owner is ref.tensor]
    for span in spans.group(filter(spans.has_bytes, [ref.tensor, *parts])):
        for tensor, layout in span.members:
            torch_private.swap_contents(tensor, torch.empty(0, dtype=layout.dtype, device=CPU))
        yield ReleasedSpan(span, recipe, *span.members[0], None, gone=True)
    if not spans.has_bytes(ref.tensor):
        torch_private.set_wrapper_device(ref.tensor, CPU)
