"""The parts of an optimizer's parameters, and its own `step` for one of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import attrs
import torch

from placement.runtime.libraries import torch_private
from placement.runtime.modules.blocks import find_blocks
from placement.runtime.modules.inventory import ComponentInventory

_KERNELS = {"foreach", "fused", "triton"}
"""These settings are decided by a part's device, which another part need not share."""


@attrs.frozen(eq=False)
class Part:
    """Parameters that are stepped together: those of one block that are all streamed, or not."""

    name: str
    parameters: list[torch.Tensor]
    is_streamed: bool = False

    def __str__(self) -> str:
        return f"the optimizer's state for {self.name}"


def find_parts(
    components: Iterable[ComponentInventory], stepped: Collection[int], streamed: Collection[int]
) -> list[Part]:
    """The parts, given the ids of the optimizer's parameters and of the streamed tensors.

    A parameter that is in no block, or that has more than one holder, is in no part.
    """
    components = list(components)
    holders = Counter(id(ref.tensor) for component in components for ref in component.parameters)
    parts = []
    for component in components:
        if not any(id(ref.tensor) in stepped for ref in component.parameters):
            continue
        for block in find_blocks(component.roots):
            own = [p for p in block.parameters() if id(p) in stepped and holders[id(p)] == 1]
            for is_streamed in (False, True):
                if found := [p for p in own if (id(p) in streamed) == is_streamed]:
                    parts.append(Part(component.module_name(block), [*found], is_streamed))
    return parts


def _is_scalar_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


def _keep_decisions(group: dict[str, Any], copied: dict[str, Any]) -> None:
    """A step may decide a setting that was left open, as optimi's does its `kahan_sum`."""
    for key in group.keys() - _KERNELS:
        if group[key] is None and isinstance(copied.get(key), bool):
            group[key] = copied[key]


class Narrowing:
    """Runs an optimizer's own `step` on some of its parameters, and without its step hooks.

    The step sees copies of the groups. So a counter that it keeps in a group goes up only in the
    trainer's own call, which comes after the parts and finds no gradient. While a part runs, this
    holds the optimizer's real attributes. If Ctrl-C skips putting them back, `restore` does.
    """

    def __init__(self) -> None:
        self._real: dict[str, Any] = {}

    def step(self, optimizer: torch.optim.Optimizer, parameters: Iterable[torch.Tensor]) -> None:
        wanted = set(map(id, parameters))
        groups, originals = [], []
        for group in optimizer.param_groups:
            if own := [parameter for parameter in group["params"] if id(parameter) in wanted]:
                counters = {k: v.clone() for k, v in group.items() if _is_scalar_tensor(v)}
                groups.append(group | counters | {"params": own})
                originals.append(group)
        narrowed = {"param_groups": groups, **torch_private.no_step_hooks()}
        self._real = {key: vars(optimizer)[key] for key in narrowed}
        try:
            vars(optimizer).update(narrowed)
            torch_private.bare_step(optimizer)
        finally:
            self.restore(optimizer)
        for original, copied in zip(originals, groups, strict=True):
            _keep_decisions(original, copied)

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        vars(optimizer).update(self._real)
        self._real = {}
