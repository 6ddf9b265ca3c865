"""The plan's casts, which are made once per component and never in a transition."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from placement.log import logger
from placement.plan import parameters as rules
from placement.plan.config import PlanConfig
from placement.plan.parameters import Key
from placement.plan.state import State
from placement.runtime.libraries import torch_private
from placement.runtime.loading.read_back import released_weight
from placement.runtime.memory.spans import Layout, rebind
from placement.runtime.modules.inventory import ComponentInventory, TensorRef
from placement.runtime.modules.selectors import parameters_of
from placement.units import DTYPE_NAMES

_FILTERS = ("filter", "forward_basis")


def wanted_dtypes(
    plan: PlanConfig, components: Mapping[str, ComponentInventory]
) -> dict[Key, torch.dtype]:
    """The dtype of each parameter and filter that the plan casts, by its id."""
    phases = [plan.states(phase, components) for phase in plan.phases]
    parameters = parameters_of(components)
    trainable = rules.ever_trainable(parameters, phases)
    wanted = rules.wanted_dtypes(plan.roles, plan.dtypes, parameters, trainable)
    for name in (name for name in components if not components[name].is_prepared):
        selectors = [s for states in phases for s in states.get(name, State()).selectors]
        globs = rules.unmatched_globs(parameters[name], selectors)
        if any(rules.matches_once_wrapped(parameters[name], glob) for glob in globs):
            # Which of its weights learn is known only after `prepare`. A cast now would round them.
            wanted = {key: wanted[key] for key in wanted.keys() - parameters[name].keys}
    for component in components.values():
        # A model's inputs come in the dtype of its first parameter.
        if component.parameters and (dtype := wanted.get(id(component.parameters[0].tensor))):
            wanted |= {id(ref.tensor): dtype for ref in filters(component)}
    return {key: getattr(torch, DTYPE_NAMES[dtype]) for key, dtype in wanted.items()}


def ever_trainable(plan: PlanConfig, components: Mapping[str, ComponentInventory]) -> set[Key]:
    phases = [plan.states(phase, components) for phase in plan.phases]
    return rules.ever_trainable(parameters_of(components), phases)


def filters(component: ComponentInventory) -> list[TensorRef]:
    """The buffers that diffusers' vocoders use as the kernels of convolutions.

    Other buffers keep their precision, but a convolution refuses a kernel of another dtype than its
    input.
    """
    buffers = [ref for ref in component.others if ref.kind == "buffer" and ref.key in _FILTERS]
    return [ref for ref in buffers if type(ref.holder).__module__.startswith("diffusers.")]


def cast(component: ComponentInventory, wanted: Mapping[int, torch.dtype]) -> None:
    # Two Parameters over the same bytes are tied too, and must end over the same bytes again.
    twins: dict[tuple[object, ...], list[torch.Tensor]] = {}
    for ref in (*component.parameters, *filters(component)):
        tensor = ref.tensor
        if wanted.get(id(tensor), tensor.dtype) == tensor.dtype:
            continue
        if released := released_weight(tensor):  # Its `prepare` got it unread.
            if released.cast(wanted[id(tensor)], keeps_rounding=False):
                continue
            released.bring(holds=True)
        storage = torch_private.storage_id(tensor.untyped_storage())
        twins.setdefault((wanted[id(tensor)], storage, Layout.of(tensor)), []).append(tensor)
    if twins:
        logger.debug("%r: %d weights are cast", component.name, len(twins))
    for tensors in twins.values():
        data = tensors[0].data.to(wanted[id(tensors[0])])
        for tensor in tensors:
            rebind(tensor, data)
            if tensor.grad is not None:
                tensor.grad = tensor.grad.to(data.dtype)
