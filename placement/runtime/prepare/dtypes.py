"""The plan's casts, which are made once per component and never in a transition."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch

from placement.policy.plan import Plan, states_of
from placement.policy.roles import lookup
from placement.policy.units import DTYPE_NAMES
from placement.runtime.libraries import huggingface, torch_private
from placement.runtime.libraries.quantizers.registry import is_quantised
from placement.runtime.memory.spans import Layout, rebind
from placement.runtime.modules import selectors
from placement.runtime.modules.inventory import ComponentInventory


def wanted_dtypes(
    plan: Plan, components: Mapping[str, ComponentInventory], excused: Collection[str] = ()
) -> dict[int, torch.dtype]:
    """The dtype of each parameter that the plan casts, by its id. Every selector is checked."""
    trainable: set[int] = set()
    for phase in plan.phases:
        states = states_of(plan, phase, components)
        learns = selectors.trainability(components, states, excused)
        trainable.update(key for key, learning in learns.items() if learning)
        for name, component in components.items():
            if name in states and states[name].requires_grad is not None:
                trainable |= selectors.select(component, "lora")
            if name in states and "embedding" in (states[name].trainable or ()):
                trainable.update(id(ref.tensor) for ref in component.parameters)
    wanted: dict[int, torch.dtype] = {}
    for name, component in components.items():
        frozen = lookup(plan.dtypes, name) or plan.dtypes.get("frozen")
        if component.manager or not plan.dtypes:
            continue
        kept = [huggingface.kept_in_fp32(root) for root in component.roots]
        for ref in component.parameters:
            tensor = ref.tensor
            dtype = plan.dtypes.get("trainable") if id(tensor) in trainable else frozen
            if dtype is None or not tensor.is_floating_point() or is_quantised(tensor):
                continue
            if id(tensor) in component.adapters or not any(k(component.path(ref)) for k in kept):
                wanted.setdefault(id(tensor), getattr(torch, DTYPE_NAMES[dtype]))
    return wanted


def cast(component: ComponentInventory, wanted: Mapping[int, torch.dtype]) -> None:
    # Two Parameters over the same bytes are tied too, and must end over the same bytes again.
    twins: dict[tuple[object, ...], list[torch.Tensor]] = {}
    for ref in component.parameters:
        tensor = ref.tensor
        if wanted.get(id(tensor), tensor.dtype) != tensor.dtype:
            key = (
                wanted[id(tensor)],
                torch_private.storage_id(tensor.untyped_storage()),
                Layout.of(tensor),
            )
            twins.setdefault(key, []).append(tensor)
    for tensors in twins.values():
        data = tensors[0].data.to(wanted[id(tensors[0])])
        for tensor in tensors:
            rebind(tensor, data)
            if tensor.grad is not None:
                tensor.grad = tensor.grad.to(data.dtype)
