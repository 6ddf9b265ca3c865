"""Which of a Placer's optimizers are stepped in parts, as its states say."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import torch

from placement.errors import PlanError
from placement.plan import stepping
from placement.plan.state import Place, State, States
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.host import HostMemory
from placement.runtime.modules.inventory import Inventory
from placement.runtime.modules.optimizers import TrackedOptimizers, parameters_of
from placement.runtime.stepping import refusals
from placement.runtime.stepping.in_backward import Stage
from placement.runtime.stepping.parts import find_parts
from placement.runtime.stepping.pieces import StreamedIn
from placement.runtime.stepping.rounding import compensates
from placement.runtime.stepping.stepper import Stepper, StepSettings


def running(attached: TrackedOptimizers) -> Iterator[Stepper]:
    return filter(None, map(Stepper.on, attached.own_optimizers()))


def check(
    attached: TrackedOptimizers, intent: States, accelerator: torch.device, sharded: Collection[int]
) -> None:
    """Refuse, before anything moves, an optimizer that cannot be stepped as these states say."""
    for optimizer in attached.own_optimizers():
        if any(id(parameter) in sharded for parameter in parameters_of(optimizer)):
            refusals.refuse_for_shards(optimizer, accelerator)
        if stepping.steps_in_backward(intent):
            refusals.refuse_step_in_backward(optimizer, attached.wrappers_of(optimizer))
            refusals.refuse_unless_separable(optimizer, "step_in_backward", accelerator)
        elif stepping.state_visits(intent) and accelerator != CPU:
            refusals.refuse_unless_separable(optimizer, stepping.ON_HOST, accelerator)


def arrange(
    attached: TrackedOptimizers,
    inventory: Inventory,
    intent: States,
    streamed: Collection[int],
    visiting: Mapping[int, StreamedIn],
    rounded: Collection[int],
    host: HostMemory,
    accelerator: torch.device,
) -> None:
    """Give each optimizer the hooks that these states need, and no others.

    A weight can have only one step in backward, so that goes to the optimizer attached last.
    """
    on_host = intent.get("optimizer", State()).place == Place.HOST
    in_backward = stepping.steps_in_backward(intent)
    sharded, card = inventory.sharded, accelerator
    if intent.get("optimizer", State()).step_on_cpu:
        visiting, card = {}, CPU
    taken: set[int] = set()
    for optimizer in reversed(attached.own_optimizers()):
        stepper = Stepper.on(optimizer)
        stepped = set(map(id, parameters_of(optimizer)))
        is_rounding = not (
            stepped.isdisjoint(rounded)
            or compensates(optimizer)
            or refusals.takes_only_16_bits(optimizer)
        )
        if is_rounding and isinstance(optimizer, torch.optim.LBFGS):
            raise PlanError(
                "L-BFGS cannot step weights that are rounded stochastically. Set dtypes.trainable "
                "to fp32, or stochastic_rounding to false."
            )
        has_visitors = not stepped.isdisjoint(visiting)
        is_needed = on_host or in_backward or is_rounding or has_visitors or stepped & sharded
        if not is_needed and (stepper is None or stepper.backward.stage is Stage.IDLE):
            if stepper is not None:
                stepper.detach()
            continue
        is_replaced = in_backward and not stepped.isdisjoint(taken)
        if not is_replaced:
            taken |= stepped
        components = inventory.components.values()
        owners = [c for c in components if any(id(ref.tensor) in stepped for ref in c.parameters)]
        settings = StepSettings(
            on_host=on_host,
            in_backward=in_backward and not is_replaced,
            is_replaced=is_replaced,
            rounded=rounded if is_rounding else (),
            visiting=visiting if has_visitors else {},
            sharded=stepped & sharded,
            card=card,
            parts=find_parts(components, stepped, streamed),
            roots=[root for component in owners for root in component.roots],
        )
        stepper = stepper or Stepper(optimizer, host)
        stepper.arrange(settings, host)
        for component in owners:
            component.hook_sets.add(stepper)
