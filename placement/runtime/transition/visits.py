"""Visits: an on-demand component comes when it is called, and the others leave.

A visit is resolved and carried out as a transition is, so it keeps the same guarantees. But it
happens inside someone's forward, so it touches only the components that come and go. The rest may
be in the middle of a pass.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping

import attrs
import torch
from torch.profiler import record_function

from placement.errors import StateError, first_line
from placement.log import logger
from placement.plan.state import Place, State
from placement.runtime.loading.verify import ReleaseVerifier
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.inventory import Inventory
from placement.runtime.offload import kinds
from placement.runtime.offload.on_demand import OnDemand, OnDemandSettings
from placement.runtime.transition.mover import Mover
from placement.runtime.transition.request import Request
from placement.runtime.transition.target import Target
from placement.runtime.transition.transition import Transition

_Wanted = Mapping[str, OnDemandSettings]


class Visits:
    """Answers the calls of one Placer's on-demand components.

    Their hooks refer to it, so they go on working if the Placer is dropped.
    """

    def __init__(
        self,
        take_inventory: Callable[[], Inventory],
        target_for: Callable[[Inventory, Request], Target],
        host: HostMemory,
        verifier: ReleaseVerifier,
    ) -> None:
        self._take_inventory, self._target_for = take_inventory, target_for
        self._host, self._verifier = host, verifier
        self._mover = Mover(host)
        self._intent: Mapping[str, State] = {}
        self._hooks: dict[str, OnDemand] = {}
        """By component, as of the last transition or visit."""

    def adopt(self, inventory: Inventory, intent: Mapping[str, State]) -> None:
        """Answer for the hooks that were just put on, and for those that `intent` asks for."""
        self._intent, self._hooks = intent, {}
        for name, component in inventory.components.items():
            is_asked_for = intent.get(name, State()).place == Place.ON_DEMAND
            for hooks in OnDemand.all_among(component.hook_sets):
                if hooks.is_open and (is_asked_for or hooks.on_call in (None, self._answer)):
                    hooks.on_call, self._hooks[name] = self._answer, hooks

    def _answer(self, called: OnDemand) -> None:
        wanted = {}
        for name, hooks in self._hooks.items():
            if hooks is called and not hooks.settings.is_here:
                wanted[name] = attrs.evolve(hooks.settings, is_here=True)
            elif hooks is not called and hooks.may_leave():
                wanted[name] = attrs.evolve(hooks.settings, is_here=False)
        if wanted:
            with record_function("placement.visit"), plain_mode():
                self._visit(wanted)
        if called.is_open and not called.settings.is_here:
            raise StateError(
                "this module is on demand, but is no longer among its Placer's components. Put it "
                "back, and give it a device before you take it out."
            )

    def _visit(self, wanted: _Wanted) -> None:
        try:
            self._carry_out(wanted)
        except BaseException as error:
            # Whoever has left need not come back: it would come when it is next called.
            away = {name: attrs.evolve(each, is_here=False) for name, each in wanted.items()}
            try:
                self._mover.finish_moves()
                traceback.clear_frames(error.__traceback__)
                self._carry_out(away)
            except BaseException as second:
                self._mover.finish_moves()
                error.add_note(
                    f"Sending {', '.join(away)} away again failed too ({first_line(second)}). No "
                    "value is lost. Apply the phase again to mend it."
                )
            raise
        names = [f"{n!r} {'comes' if each.is_here else 'leaves'}" for n, each in wanted.items()]
        logger.debug("%s: %s", ", ".join(names), self._mover.summary())

    def _carry_out(self, wanted: _Wanted) -> None:
        inventory = self._take_inventory()
        moving = {name: c for name, c in inventory.components.items() if name in wanted}
        request = Request(self._intent)
        for name, component in moving.items():
            request.offloads[name, OnDemand] = wanted[name]
            if not wanted[name].is_here:
                kinds.reset(component)
        inventory = kinds.with_residence(inventory)
        target = self._target_for(inventory, request)
        part = attrs.evolve(inventory, components=moving)
        _drop_casts_of_leavers(part, target)
        try:
            Transition(part, target, self._host, self._verifier).carry_out(self._mover)
        finally:
            self.adopt(inventory, self._intent)


def _drop_casts_of_leavers(inventory: Inventory, target: Target) -> None:
    """Autocast caches its copy of each fp32 weight that requires grad, on the device.

    The cache is emptied only if it has to be. A weight that is used before and after would get its
    two gradients summed in another precision.
    """
    for component in inventory.components.values():
        for ref in component.parameters:
            weight = ref.tensor
            is_cached = weight.requires_grad and weight.dtype == torch.float32
            if is_cached and weight.device not in (CPU, target.places.get(id(weight))):
                torch.clear_autocast_cache()
                return
