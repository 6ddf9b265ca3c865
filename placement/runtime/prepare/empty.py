"""From a component that was built on the meta device to one that is released."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.libraries import huggingface, torch_private
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.loading.recipes import KeyMatcher, Recipe, WeightSource
from placement.runtime.loading.released import ReleasedSpan, add_guards
from placement.runtime.loading.unused import refuse_unused
from placement.runtime.loading.weight_files import Entry, is_fp8
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.inventory import ComponentInventory, TensorRef, scan
from placement.runtime.prepare.dtypes import filters


class EmptyComponent:
    """Takes a component with no weights through two steps, between which it may be quantised.

    That happens on the meta device too, and gives each layer its final form. Its first load is then
    an ordinary refill, which quantises one tensor at a time.
    """

    def __init__(self, component: ComponentInventory, source: WeightSource) -> None:
        self._component, self._source = component, source
        self._checkpoint = source.open()
        self._dtypes: dict[str, torch.dtype] = {}
        """What each tensor of the checkpoint is cast to, by its key."""
        self._saved = set(component.roots[0].state_dict())

    def cast(self, wanted: Mapping[int, torch.dtype]) -> None:
        """Check the checkpoint, and give each parameter the plan's dtype or else the file's."""
        component, root = self._component, self._component.roots[0]
        keys = KeyMatcher(component, self._checkpoint)
        stored = [(ref, keys.require(ref)) for ref in self._stored(component, keys)]
        entries = {key: self._checkpoint.entries[key] for _, key in stored}
        refuse_unused(root, self._source, self._checkpoint, keys.unused())
        kept = {fp16: huggingface.kept_in_fp32(root, fp16) for fp16 in (False, True)}
        dtypes_of_others = {wanted.get(id(ref.tensor)) for ref in component.parameters}
        for_fp8 = _usual_dtype(entries.values())
        for ref, key in stored:
            tensor, entry = ref.tensor, entries[key]
            if entry.shape != tuple(tensor.shape):
                raise StateError(f"{entry.source}: {key!r} does not fit the component's config.")
            if ref.kind == "buffer":
                continue
            if tensor.is_floating_point() and not entry.dtype.is_floating_point:
                raise StateError(
                    f"{entry.source}: {key!r} is packed as {entry.dtype}, which cannot be read. "
                    "Give a checkpoint that is not quantised."
                )
            # No layer computes in fp8, and any wider dtype holds its values exactly.
            in_file = for_fp8 if is_fp8(entry.dtype) else entry.dtype
            is_fp16 = in_file == torch.float16 or torch.float16 in dtypes_of_others
            unplanned = tensor.dtype if kept[is_fp16](component.path(ref)) else in_file
            dtype = self._dtypes.setdefault(key, wanted.get(id(tensor), unplanned))
            tensor.data = tensor.data.to(dtype)
        for ref in filters(component):
            ref.tensor.data = ref.tensor.data.to(wanted.get(id(ref.tensor), ref.tensor.dtype))

    def release(self, quantizing_on: torch.device) -> None:
        """Replace what the checkpoint holds by released tensors."""
        name, roots = self._component.name, self._component.roots
        component = scan(name, roots)
        keys = KeyMatcher(component, self._checkpoint)
        plain: dict[int, ReleasedSpan] = {}
        packed: list[ReleasedSpan] = []
        for ref in self._stored(component, keys):
            recipe = Recipe(self._source, ref, keys.require(ref), stamp=self._checkpoint.stamp)
            if quantizer_of(ref.tensor):
                recipe = attrs.evolve(recipe, via=self._dtypes[recipe.key], device=quantizing_on)
                packed += _release_quantized(ref, recipe)
                continue
            if id(ref.tensor) not in plain:
                plain[id(ref.tensor)] = _release_plain(ref, recipe)
            ref.slots[ref.key] = plain[id(ref.tensor)].leaf
        add_guards([scan(name, roots)], [*plain.values(), *packed])

    def _stored(self, component: ComponentInventory, keys: KeyMatcher) -> list[TensorRef]:
        """A buffer that the model does not save keeps its computed value, whatever the file has."""
        stored = list(component.parameters)
        for ref in component.others:
            if ref.kind == "buffer" and component.path(ref) in self._saved and keys.find(ref):
                stored.append(ref)
        return stored


def _usual_dtype(entries: Iterable[Entry]) -> torch.dtype:
    """That of most of the tensors that have 16 bits or more."""
    dtypes = [entry.dtype for entry in entries]
    counts = Counter(dtype for dtype in dtypes if dtype.is_floating_point and not is_fp8(dtype))
    return max(counts, key=counts.__getitem__, default=torch.float32)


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
