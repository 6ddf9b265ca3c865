"""Finding the modules of an attached optimizer's weights that are in no component.

A discriminator is one. Its buffers and frozen weights must be alike on every rank too, but the
optimizer shows only parameters, and a parameter does not know its module.
"""

from __future__ import annotations

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import nn

from placement.runtime.libraries.torch_private import MODULE_FIELDS, own_children, own_parameters
from placement.runtime.modules.inventory import ComponentInventory, scan

Parents = dict[int, list[nn.Module]]
"""By the id of a parameter or a module, the modules that have it in a slot."""


class OutsideModules:
    """Holds weakly the weights that it has looked for, and the modules that it found."""

    def __init__(self) -> None:
        self._weights = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._modules = weakref.WeakValueDictionary[str, nn.Module]()
        """By a name that the ranks have in common. Each comes before any that holds it."""
        self._trainers = weakref.WeakSet[nn.Module]()
        """The modules that hold a component."""

    def look_for(
        self, weights: Sequence[torch.Tensor], components: Collection[ComponentInventory]
    ) -> bool:
        """Say whether any of these is new. Only then is the search made, which is slow."""
        if all(id(weight) in self._weights for weight in weights):
            return False
        self._weights.update({id(weight): weight for weight in weights})
        parents = _parents()
        roots = [root for component in components for root in component.roots]
        self._trainers = weakref.WeakSet(_above(roots, parents))
        self._modules = weakref.WeakValueDictionary(_by_name(_above(weights, parents), weights))
        return True

    def inventories(self, components: Collection[ComponentInventory]) -> list[ComponentInventory]:
        """Each has what is neither a component's nor in an earlier one."""
        seen = {module for component in components for module in component.modules}
        found = []
        for name, module in self._modules.items():
            inventory = scan(name, [module])
            inventory.parameters = [ref for ref in inventory.parameters if ref.holder not in seen]
            inventory.others = [ref for ref in inventory.others if ref.holder not in seen]
            if module in self._trainers:
                inventory.others = [ref for ref in inventory.others if self._is_a_layer(ref.holder)]
            seen.update(inventory.modules)
            if inventory.manager != "FSDP":
                found.append(inventory)
        return found

    def _is_a_layer(self, module: nn.Module) -> bool:
        """Any other buffer in a trainer may be the rank's own data."""
        return module not in self._trainers and any(True for _ in module.parameters())


def _parents() -> Parents:
    gc.collect()
    everything = gc.get_objects()
    if not any(each is nn.Module for each in everything):  # The script has called gc.freeze().
        gc.unfreeze()
        everything = gc.get_objects()
        gc.freeze()
    parents: Parents = defaultdict(list)
    for each in everything:
        if issubclass(type(each), nn.Module) and vars(each).keys() >= MODULE_FIELDS:
            for part in (*own_parameters(each).values(), *own_children(each).values()):
                parents[id(part)].append(each)
    return parents


def _above(parts: Iterable[object], parents: Parents) -> set[nn.Module]:
    """Every module that has one of them, at any depth."""
    found: set[nn.Module] = set()
    while parts := {parent for part in parts for parent in parents[id(part)]} - found:
        found.update(parts)
    return found


def _by_name(holders: Iterable[nn.Module], weights: Sequence[torch.Tensor]) -> dict[str, nn.Module]:
    """The smallest first. Two with one name are left out, as the ranks could mix them up."""
    indices = {id(weight): index for index, weight in enumerate(weights)}
    names = {}
    for module in sorted(holders, key=lambda holder: len(list(holder.modules()))):
        paths = [
            (indices[id(w)], path) for path, w in module.named_parameters() if id(w) in indices
        ]
        index, path = min(paths, default=(0, ""))
        names[module] = f"{type(module).__name__}(with weight {index} as {path})"
    counts = Counter(names.values())
    return {name: module for module, name in names.items() if counts[name] == 1}
