"""Keeping every bit of what will learn in fp32, in a model that was loaded in 16 bits.

Which weights learn is known only after `prepare`, and loading them all in fp32 until then would
take twice the RAM.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from placement.plan.parameters import original_name
from placement.runtime.libraries.quantizers.registry import is_quantized
from placement.runtime.loading.recipes import KeyMatcher, Recipe, WeightSource
from placement.runtime.memory.spans import has_bytes
from placement.runtime.modules.inventory import ComponentInventory

_COPY_BY_PEFT = re.compile(r"(?<![^.])modules_to_save\.[^.]+\.")


class FullPrecision(TorchFunctionMode):
    """A context around one `prepare`, which remembers the values that are rounded below `dtype`.

    PEFT gives an adapter its layer's dtype, and a resume then copies or casts fp32 values into it.
    An adapter's random start is left rounded, as in a script that loads its model in 16 bits.
    """

    def __init__(self, dtype: torch.dtype | None, source: WeightSource) -> None:
        super().__init__()
        self._itemsize, self._source = dtype.itemsize if dtype else 0, source
        self._unrounded = WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]()
        """By the storage that has them rounded."""
        self._random = WeakSet[torch.UntypedStorage]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_")):
            self._random.add(result.untyped_storage())
        elif func is torch.Tensor.copy_ and len(args) > 1 and has_bytes(result):
            self._random.discard(result.untyped_storage())
            self._note(args[1], result)
        elif func is torch.Tensor.to and type(args[0]) is nn.Parameter:
            self._note(None if args[0].untyped_storage() in self._random else args[0], result)
        return result

    def _note(self, wide: Any, narrow: torch.Tensor) -> None:
        if self._would_round(wide, narrow):
            self._unrounded[narrow.untyped_storage()] = wide.detach()

    def _would_round(self, wide: Any, narrow: torch.Tensor) -> bool:
        if not (torch.is_tensor(wide) and wide.is_floating_point()) or is_quantized(narrow):
            return False
        return narrow.itemsize < min(wide.itemsize, self._itemsize)

    def widen(self, component: ComponentInventory, wanted: Mapping[int, torch.dtype]) -> None:
        """Give each weight that is about to be widened the values that it was rounded from."""
        due = []
        for ref in component.parameters:
            if wanted.get(id(ref.tensor), ref.tensor.dtype).itemsize > ref.tensor.itemsize:
                due.append(ref)
        if not due:
            return
        checkpoint = self._source.open()
        keys = KeyMatcher(component, checkpoint)
        by_name = {original_name(component.path(ref)): ref for ref in component.parameters}
        for ref in due:
            weight, values = ref.tensor, self._unrounded.get(ref.tensor.untyped_storage())
            original = by_name.get(_COPY_BY_PEFT.sub("", original_name(component.path(ref))), ref)
            if values is None and (key := keys.find(original)) is not None:
                values = Recipe(self._source, ref, key).values(checkpoint).get(id(weight))
            if values is None or values.shape != weight.shape:
                continue
            values = values.to(weight.device)
            if torch.equal(values.to(weight.dtype), weight):  # Or else `prepare` has changed it.
                weight.data = values.to(wanted[id(weight)], copy=True)
