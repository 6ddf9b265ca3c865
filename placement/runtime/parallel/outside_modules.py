"""Finding the modules of an attached optimizer's weights that are in no component.

A discriminator is one. Its buffers and frozen weights must be alike on every rank too, but the
optimizer shows only parameters, and a parameter does not know its module.
"""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import nn

from placement.runtime.libraries.torch_private import MODULE_FIELDS, own_children, own_parameters
from placement.runtime.modules.inventory import ComponentInventory, scan


class OutsideModules:
    """Holds weakly the weights that it has looked for, and the modules that it found."""

    def __init__(self) -> None:
        self._weights = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._modules = weakref.WeakValueDictionary[str, nn.Module]()
        """By a name that the ranks have in common. Each comes before any that holds it."""

    def look_for(self, weights: Sequence[torch.Tensor]) -> bool:
        """Say whether any of these is new. Only then is the search made, which is slow."""
        if all(id(weight) in self._weights for weight in weights):
            return False
        self._weights.update({id(weight): weight for weight in weights})
        self._modules = weakref.WeakValueDictionary(_holders_of(weights))
        return True

    def inventories(self, components: Collection[ComponentInventory]) -> list[ComponentInventory]:
        """Each has what is neither a component's nor in an earlier one."""
        seen = {module for component in components for module in component.modules}
        found = []
        for name, module in self._modules.items():
            inventory = scan(name, [module])
            inventory.parameters = [ref for ref in inventory.parameters if ref.holder not in seen]
            inventory.others = [ref for ref in inventory.others if ref.holder not in seen]
            seen.update(inventory.modules)
            if not inventory.manager:
                found.append(inventory)
        return found


def _holders_of(weights: Sequence[torch.Tensor]) -> dict[str, nn.Module]:
    """Every module that has one of them, at any depth."""
    gc.collect()
    parents: dict[int, list[nn.Module]] = defaultdict(list)
    for each in gc.get_objects():
        if issubclass(type(each), nn.Module) and vars(each).keys() >= MODULE_FIELDS:
            for part in (*own_parameters(each).values(), *own_children(each).values()):
                parents[id(part)].append(each)
    first_weight: dict[nn.Module, int] = {}
    for index, weight in enumerate(weights):
        waiting = list(parents[id(weight)])
        while waiting:
            if (module := waiting.pop()) not in first_weight:
                first_weight[module] = index
                waiting += parents[id(module)]
    keys = {
        m: (len(list(m.modules())), index, type(m).__name__) for m, index in first_weight.items()
    }
    in_order = sorted(keys.items(), key=lambda pair: pair[1])
    return {f"{kind}({size} modules, from weight {i})": m for m, (size, i, kind) in in_order}
