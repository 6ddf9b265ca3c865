"""From a component that was built on the meta device to one that is released."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.libraries import huggingface, torch_private
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.loading.recipes import KeyMatcher, Recipe, WeightSource
from placement.runtime.loading.released import ReleasedSpan, add_guards
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.inventory import BUFFER, ComponentInventory, TensorRef, scan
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

    def cast(self, wanted: Mapping[int, torch.dtype]) -> None:
        """Check the checkpoint, and give each parameter the plan's dtype or else the file's."""
        component, root = self._component, self._component.roots[0]
        keys = KeyMatcher(component, self._checkpoint)
        kept = {fp16: huggingface.kept_in_fp32(root, fp16) for fp16 in (False, True)}
        dtypes_of_others = {wanted.get(id(ref.tensor)) for ref in component.parameters}
        for ref in _stored(component, keys):
            tensor, key = ref.tensor, keys.require(ref)
            entry = self._checkpoint.entries[key]
            if entry.shape != tuple(tensor.shape):
                raise StateError(f"{entry.source}: {key!r} does not fit the component's config.")
            if ref.kind == BUFFER:
                continue
            is_fp16 = entry.dtype == torch.float16 or torch.float16 in dtypes_of_others
            unplanned = tensor.dtype if kept[is_fp16](component.path(ref)) else entry.dtype
            dtype = self._dtypes.setdefault(key, wanted.get(id(tensor), unplanned))
            tensor.data = tensor.data.to(dtype)
        for ref in filters(component):
            ref.tensor.data = ref.tensor.data.to(wanted.get(id(ref.tensor), ref.tensor.dtype))

    def release(self, quantising_on: torch.device) -> None:
        """Replace what the checkpoint holds by released tensors."""
        name, roots = self._component.name, self._component.roots
        component = scan(name, roots)
        keys = KeyMatcher(component, self._checkpoint)
        plain: dict[int, ReleasedSpan] = {}
        packed: list[ReleasedSpan] = []
        for ref in _stored(component, keys):
            key = keys.require(ref)
            if quantizer_of(ref.tensor):
                recipe = Recipe(self._source, ref, key, self._dtypes[key], quantising_on)
                packed += _release_quantised(ref, recipe)
                continue
            if id(ref.tensor) not in plain:
                plain[id(ref.tensor)] = _release_plain(ref, self._source, key)
            ref.slots[ref.key] = plain[id(ref.tensor)].leaf
        add_guards([scan(name, roots)], [*plain.values(), *packed])


def _stored(component: ComponentInventory, keys: KeyMatcher) -> list[TensorRef]:
    buffers = [ref for ref in component.others if ref.kind == BUFFER and keys.find(ref)]
    return [*component.parameters, *buffers]


def _release_plain(ref: TensorRef, source: WeightSource, key: str) -> ReleasedSpan:
    old = ref.tensor
    new = torch.empty(0, dtype=old.dtype, device=CPU)
    if ref.kind != BUFFER:
        new = nn.Parameter(new, old.requires_grad)
        vars(new).update(vars(old))
    layout = spans.Layout.of(torch.empty(old.shape, dtype=old.dtype, device="meta"))
    span = spans.Span([(new, layout)], old.nbytes)
    recipe = Recipe(source, ref._replace(tensor=new), key)
    return ReleasedSpan(span, recipe, new, layout, None, gone=True)


def _release_quantised(ref: TensorRef, recipe: Recipe) -> Iterator[ReleasedSpan]:
    """The library has put its tensors in objects of its own, so each is emptied where it is."""
    parts = [part.tensor for part in scan("", [ref.holder]).others if part.owner is ref.tensor]
    for span in spans.group(filter(spans.has_bytes, [ref.tensor, *parts])):
        for tensor, layout in span.members:
            torch_private.swap_contents(tensor, torch.empty(0, dtype=layout.dtype, device=CPU))
        yield ReleasedSpan(span, recipe, *span.members[0], None, gone=True)
    if not spans.has_bytes(ref.tensor):
        torch_private.set_wrapper_device(ref.tensor, CPU)
