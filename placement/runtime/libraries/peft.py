"""PEFT: which layers and parameters are adapters."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence

from torch import nn


def is_adapter_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def adapters(modules: Sequence[nn.Module]) -> dict[int, bool]:
    """The id of each adapter parameter, and whether its adapter is active."""
    found: dict[int, bool] = {}
    kinds = {cls for cls in set(map(type, modules)) if hasattr(cls, "adapter_layer_names")}
    for layer in [module for module in modules if type(module) in kinds] if kinds else ():
        active = getattr(layer, "active_adapters", ())
        for adapter, parameter in _adapter_parameters(layer):
            found[id(parameter)] = found.get(id(parameter), False) or adapter in active
    return found


def _adapter_parameters(layer: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for attribute in getattr(layer, "adapter_layer_names", ()):
        try:
            container = operator.attrgetter(attribute)(layer)
        except AttributeError:
            continue
        if isinstance(container, nn.Module):
            for name, parameter in container.named_parameters():
                yield name.partition(".")[0], parameter


def ranks(modules: Iterable[nn.Module]) -> set[int]:
    """The ranks of the active LoRA layers."""
    return {
        rank
        for layer in filter(is_adapter_layer, modules)
        for adapter, rank in getattr(layer, "r", {}).items()
        if adapter in getattr(layer, "active_adapters", ())
    }
