"""Finding a model's repeated blocks from its structure alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from torch import nn

from placement.runtime.libraries import peft

_CONTAINERS = (nn.ModuleList, nn.Sequential)


def find_blocks(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """The members of lists of like modules, the innermost that still hold most of the weights.

    That gives a transformer's layers, and a UNet's resnets and attention layers instead of its
    few, very unequal levels. A class that occurs only once is not a repeated block.
    """
    found = list(dict.fromkeys(block for root in roots for block in _search(root)))
    counts = Counter(map(type, found))
    return [block for block in found if counts[type(block)] > 1]


def _search(module: nn.Module) -> list[nn.Module]:
    if peft.is_adapter_layer(module):
        return []
    members = list(module.children())
    stack = isinstance(module, _CONTAINERS) and len(set(map(type, members))) == 1
    found = []
    for member in members:
        inner = _search(member)
        if stack and _is_composite(member) and 2 * sum(map(_weight, inner)) <= _weight(member):
            inner = [member]
        found += inner
    return found


def _is_composite(module: nn.Module) -> bool:
    if type(module).forward is nn.Module.forward or peft.is_adapter_layer(module):
        return False
    return any(_weight(child) for child in module.children())


def _weight(module: nn.Module) -> int:
    """Layers with weights. Unlike bytes, the count survives release, quantising and LoRA."""
    if peft.is_adapter_layer(module):
        return 1
    own = any(parameter is not None for parameter in module._parameters.values())
    return own + sum(map(_weight, module.children()))
