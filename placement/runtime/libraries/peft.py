"""PEFT: which layers and parameters are adapters."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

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


def adapter_of_each(modules: Iterable[nn.Module]) -> dict[int, str]:
    """The name of the adapter that each adapter parameter is of, by its id."""
    layers = filter(is_adapter_layer, modules)
    return {id(weight): name for layer in layers for name, weight in _adapter_parameters(layer)}


def _adapter_parameters(layer: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for attribute in getattr(layer, "adapter_layer_names", ()):
        try:
            container = operator.attrgetter(attribute)(layer)
        except AttributeError:
            continue
        if isinstance(container, nn.Module):
            for name, parameter in container.named_parameters():
                yield name.partition(".")[0], parameter


def trained_biases(modules: Iterable[nn.Module]) -> set[int]:
    """The ids of the model's own biases that an active adapter's `bias` setting makes learn."""
    found: set[int] = set()
    for model in modules:
        configs = vars(model).get("peft_config")
        for adapter, config in configs.items() if isinstance(configs, dict) else ():
            setting = getattr(config, "bias", "none")
            if setting != "none":
                found.update(map(id, _biases(model, adapter, setting)))
    return found


def _biases(model: nn.Module, adapter: str, setting: str) -> list[nn.Parameter]:
    layers: list[Any] = list(filter(is_adapter_layer, model.modules()))
    if not any(adapter in getattr(layer, "active_adapters", ()) for layer in layers):
        return []
    if setting == "all":
        named = model.named_parameters()
        # `modules_to_save` trains a copy, and leaves its original frozen.
        return [p for n, p in named if f".{n}".endswith(".bias") and "original_module" not in n]
    bases = [layer.get_base_layer() for layer in layers if hasattr(layer, "get_base_layer")]
    return [base.bias for base in bases if getattr(base, "bias", None) is not None]


def base_model(root: Any) -> Any:
    """The model inside a `PeftModel`, or else the module itself."""
    return root.get_base_model() if hasattr(root, "get_base_model") else root


def wrappers_around(modules: Iterable[nn.Module], layers: Iterable[nn.Module]) -> list[nn.Module]:
    wrapped = set(layers)
    wrappers = filter(is_adapter_layer, modules)
    return [wrapper for wrapper in wrappers if getattr(wrapper, "base_layer", None) in wrapped]


def is_plain_lora(wrapper: nn.Module) -> bool:
    from peft.tuners.lora import Linear

    return type(wrapper) is Linear


def mergeable_layers(block: nn.Module) -> list[nn.Module]:
    """The layers that may merge or unmerge an adapter, as a disabled one does in its forward."""
    return [layer for layer in block.modules() if hasattr(type(layer), "unmerge")]


def merged_adapters(layer: Any) -> tuple[str, ...]:
    return tuple(getattr(layer, "merged_adapters", ()))


def replaces_weights_every_forward(layer: Any) -> bool:
    """An adapter on torch's own attention module runs by merging, into new Parameters."""
    base = getattr(layer, "base_layer", None) if is_adapter_layer(layer) else None
    return isinstance(base, nn.MultiheadAttention)


def ranks(modules: Iterable[nn.Module]) -> set[int]:
    """The ranks of the active LoRA layers."""
    return {
        rank
        for layer in filter(is_adapter_layer, modules)
        for adapter, rank in getattr(layer, "r", {}).items()
        if adapter in getattr(layer, "active_adapters", ())
    }
