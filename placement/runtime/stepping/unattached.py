"""An optimizer's first step: whether it must be attached, and whether it can train at all."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from placement.errors import StateError
from placement.plan.state import Place, State, States
from placement.runtime.libraries import torch_private
from placement.runtime.modules.inventory import ComponentInventory
from placement.runtime.modules.optimizers import TrackedOptimizers, parameters_of
from placement.runtime.stepping.stepper import Stepper


def refuse_before_train(
    components: Iterable[ComponentInventory], intent: States, train: States
) -> None:
    """A loader leaves a model in eval mode, where its dropout is off."""
    for component in components:
        name = component.name
        in_eval = not any(root.training for root in component.roots)
        if name not in intent and in_eval and train.get(name, State()).training:
            raise StateError(
                f"the optimizer is stepping {name!r}, which is in eval mode, and no phase is in "
                "force. Call placer.apply('train') before you train."
            )


def refuse_stale(component: ComponentInventory, stepped: Collection[int]) -> None:
    """For a component with a `prepare`, whose adapter an earlier optimizer cannot know of."""
    adapters = [r.tensor for r in component.parameters if id(r.tensor) in component.adapters]
    learning = {id(weight) for weight in adapters if weight.grad is not None}
    has_frozen = any(
        id(r.tensor) in stepped and not r.tensor.requires_grad for r in component.parameters
    )
    if learning and has_frozen and learning.isdisjoint(stepped):
        raise StateError(
            f"the optimizer was built before `prepare` gave {component.name!r} its adapter, which "
            "would never learn. Build it after placer.apply('train')."
        )


def refuse_rival(attached: TrackedOptimizers, stepped: Collection[int]) -> None:
    for optimizer in attached.own_optimizers():
        stepper = Stepper.on(optimizer)
        is_shared = any(id(parameter) in stepped for parameter in parameters_of(optimizer))
        if is_shared and stepper is not None and stepper.backward.stepped:
            raise StateError(
                "another optimizer has stepped these weights in backward, since it is the one that "
                "is attached. Call placer.attach(optimizer) on the new one before its forward."
            )


def refuse_in_backward(intent: States, is_parallel: bool) -> None:
    """Attaching makes a transition, which would lose the gradients that are on their way."""
    has_travellers = is_parallel or any(state.stream_trainable for state in intent.values())
    if has_travellers and torch_private.in_backward():
        raise StateError(
            "an optimizer takes its first step inside backward, where it cannot be attached. Call "
            "placer.attach(optimizer) on each before the forward."
        )


def needs_attaching(names: Collection[str], intent: States) -> bool:
    """Whether these states count on the hooks of an optimizer that steps these components."""
    for name in names:
        state = intent.get(name, State())
        leaves_the_card = state.stream_trainable or state.place == Place.ON_DEMAND
        if leaves_the_card or "embedding" in state.selectors:
            return True
    state = intent.get("optimizer", State())
    return bool(state.device or state.step_in_backward)
