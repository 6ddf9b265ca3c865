"""What a script that does not know of the quantising must not do to a model that we quantised.

That includes one whose weights we left packed. These overrides stay for as long as it is quantised.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.libraries import overrides, subclasses, torch_private
from placement.runtime.libraries.quantizers.packed import PackedWeight
from placement.runtime.loading.origin import folder_of
from placement.runtime.loading.recipes import WeightSource
from placement.runtime.modules.inventory import ComponentInventory
from placement.runtime.prepare.quantize import is_ours

_MERGING = ("fuse_lora", "merge_adapter", "merge_and_unload")
_OWNER = "quantised"


def put_on(component: ComponentInventory, source: WeightSource | None) -> None:
    """Call this again when the component has gained an adapter."""
    name = component.name
    for module in component.modules:
        overrides.remove(module, _OWNER)
        for method in _MERGING:
            if hasattr(type(module), method):
                overrides.add(module, method, functools.partial(_refuse_merge, name), _OWNER)
        if hasattr(type(module), "from_pretrained") and is_ours(module):
            save = functools.partial(_save_elsewhere, name, source)
            overrides.add(module, "save_pretrained", save, _OWNER)
        weight = torch_private.own_weight(module)
        if isinstance(weight, PackedWeight):
            overrides.add(module, torch_private.CONVERT, _convert_packed, _OWNER)
        elif weight is not None and subclasses.is_wrapper(weight):
            overrides.add(module, torch_private.CONVERT, _convert_wrapper, _OWNER)


def _refuse_merge(name: str, *_: Any, **__: Any) -> None:
    raise StateError(
        f"{name!r} is quantised, by the plan or in its checkpoint, and most of an adapter would be "
        "rounded away if it were merged into that. It runs the same unmerged. For a merged file, "
        "save the adapter, and merge it into the original model."
    )


def _save_elsewhere(
    name: str,
    source: WeightSource | None,
    model: nn.Module,
    save: Callable[..., Any],
    save_directory: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if source is None and (folder := folder_of(model, name)):
        source = WeightSource(name, folder)
    if source is not None and source.is_in(save_directory):
        raise StateError(
            f"the plan has quantised {name!r}, so saving it in {save_directory} would replace the "
            "original weights by rounded ones. Save to another folder."
        )
    return save(save_directory, *args, **kwargs)


def _convert_packed(
    layer: nn.Module,
    convert_all: Callable[..., Any],
    convert: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """torch would unpack the weight to move it."""
    slots = torch_private.own_parameters(layer)
    weight = slots.get("weight")
    if not isinstance(weight, PackedWeight):  # It is away, and `AwayMarks` has seen to it.
        return convert_all(convert, *args, **kwargs)
    wanted = convert(torch.empty(0, 0, dtype=weight.dtype, device=weight.device))
    weight.convert(wanted.device, wanted.dtype)
    try:
        slots["weight"] = None
        return convert_all(convert, *args, **kwargs)
    finally:
        slots["weight"] = weight


def _convert_wrapper(
    layer: Any,
    convert_all: Callable[..., Any],
    convert: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """torchao's weight ignores a cast, and then no longer suits its bias or its input."""
    result = convert_all(convert, *args, **kwargs)
    if (weight := layer.weight) is not None:
        dtype = convert(torch.empty(0, 0, dtype=weight.dtype, device=weight.device)).dtype
        torch_private.set_wrapper_device(weight, weight.device, dtype)
    return result
