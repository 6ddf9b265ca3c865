"""Keeping every bit of what will learn in fp32, in a model that was loaded in 16 bits.

Which weights learn is known only after `prepare`, and loading them all in fp32 until then would
take twice the RAM.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from placement.policy.parameters import original_name
from placement.runtime.libraries.quantizers.registry import is_quantised
from placement.runtime.loading.recipes import KeyMatcher, Recipe, WeightSource
from placement.runtime.modules.inventory import ComponentInventory

_COPY_BY_PEFT = re.compile(r"(?<![^.])modules_to_save\.[^.]+\.")


class FullPrecision(TorchFunctionMode):
    """A context around one `prepare`, and what it has seen there.

    PEFT casts a new adapter to its layer's dtype, and a resume then copies fp32 values into it. In
    this context a new parameter is not cast below `dtype`. For an older one, the values that are
    copied into it are remembered.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype | None, source: WeightSource) -> None:
        super().__init__()
        self._itemsize, self._source = dtype.itemsize if dtype else 0, source
        self._older = set(module.parameters())
        self._copied: dict[torch.UntypedStorage, torch.Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.Tensor.to and type(args[0]) is nn.Parameter:
            if args[0] not in self._older and self._would_round(args[0], result):
                return args[0].to(result.device)
        elif func is torch.Tensor.copy_ and len(args) > 1 and self._would_round(args[1], result):
            self._copied[result.untyped_storage()] = args[1]
        return result

    def _would_round(self, wide: Any, narrow: torch.Tensor) -> bool:
        if not (torch.is_tensor(wide) and wide.is_floating_point()) or is_quantised(narrow):
            return False
        return narrow.itemsize < min(wide.itemsize, self._itemsize)

    def widen(self, component: ComponentInventory, wanted: Mapping[int, torch.dtype]) -> None:
        """Give each weight that is about to be widened the values that it was rounded from."""
        due = [
            r
            for r in component.parameters
            if wanted.get(id(r.tensor), r.tensor.dtype).itemsize > r.tensor.itemsize
        ]
        if not due:
            return
        checkpoint = self._source.open()
        keys = KeyMatcher(component, checkpoint)
        by_name = {original_name(component.path(ref)): ref for ref in component.parameters}
        for ref in due:
            weight, values = ref.tensor, self._copied.get(ref.tensor.untyped_storage())
            original = by_name.get(_COPY_BY_PEFT.sub("", original_name(component.path(ref))), ref)
            if values is None and (key := keys.find(original)) is not None:
                values = Recipe(self._source, ref, key).values(checkpoint).get(id(weight))
            if values is None or values.shape != weight.shape:
                continue
            values = values.to(weight.device)
            if torch.equal(values.to(weight.dtype), weight):  # Or else `prepare` has changed it.
                weight.data = values.to(wanted[id(weight)], copy=True)
