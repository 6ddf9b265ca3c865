"""The hooks of a component that waits off the device until it is called.

They only watch: for a call, and for a backward that is still to come. The moves are made by
`transition/visits.py`, which then replaces these hooks by a set for the component's new place.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.plan.residency import Conditions
from placement.plan.state import Place, State
from placement.runtime.libraries import peft, torch_private
from placement.runtime.memory import devices, spans
from placement.runtime.memory.devices import Location
from placement.runtime.memory.host import HostMemory
from placement.runtime.modules.hooks import HookSet, output_nodes, own_pre_hooks
from placement.runtime.modules.inventory import ComponentInventory
from placement.runtime.offload.base import OffloadHooks, OffloadSettings, Selection
from placement.runtime.offload.streamer import Streamer, StreamSettings


@attrs.frozen(kw_only=True)
class OnDemandSettings(OffloadSettings):
    home: torch.device
    waits: Place
    stream_blocks: int
    disk_blocks: int
    stream_trainable: bool
    trains: bool
    """Whether the phase trains it. Only then does optimizer state come along."""
    is_here: bool
    """Whether it is on the device now. A snapshot thus records who was visiting."""

    @property
    def conditions(self) -> Conditions:
        return Conditions(waits=self.waits, is_called=self.is_here, trains=self.trains)

    def implied(self) -> dict[type[OffloadHooks[Any]], OffloadSettings | None]:
        """The settings of other kinds, which must change as the component comes and goes."""
        if not (self.stream_blocks and self.conditions.streams):
            return {Streamer: None}
        settings = StreamSettings(
            home=self.home,
            blocks=self.stream_blocks,
            disk_blocks=self.disk_blocks,
            with_learners=self.stream_trainable,
        )
        return {Streamer: settings}


class _Backward:
    """The backward of one call. It is in `due` until it has run, or its graph has been dropped.

    Only the graph's nodes keep it alive, through their hooks.
    """

    def __init__(self, due: weakref.WeakSet[_Backward]) -> None:
        self._due = due
        due.add(self)

    def begin(self, _gradients: object) -> None:
        if not torch_private.backward_retains_graph():
            torch_private.call_after_backward(lambda: self._due.discard(self))


class OnDemand(OffloadHooks[OnDemandSettings]):
    """Reports each call of one component to `on_call`, and knows whether it may leave.

    While the component is away, every module of it is hooked, so that whichever is reached first
    brings it. While it is here, only its entrances are, which leaves its blocks free to be
    compiled. Those are the model, its children (`vae.decode` reaches only them), and any layer by
    which it has ever come.

    A module that needs no visit is never hooked, because another component may be calling it. Older
    diffusers has one `SiLU` for all its models, and two experts may share a layer.
    """

    goes_first = True

    def __init__(
        self,
        component: ComponentInventory,
        settings: OnDemandSettings,
        selection: Selection,
        host: HostMemory,
    ) -> None:
        super().__init__(component, settings, selection, host)
        self.on_call: Callable[[OnDemand], None] | None = None
        self._name = component.name
        self._inner = HookSet()
        """The hooks below the roots. A component that shares a layer must not find us there."""
        self._outermost: int | None = None
        """The id of the module whose call is under way."""
        self._backward: _Backward | None = None
        """That call's, once it has made a graph."""
        self._due = weakref.WeakSet[_Backward]()
        self._empty_firsts: list[torch.Tensor] = []
        replaced = OnDemand.among(component.hook_sets)
        self._came_by: weakref.WeakSet[nn.Module] = (
            replaced._came_by if replaced else weakref.WeakSet()
        )
        if replaced is not None and replaced.settings.is_here:
            self._due = replaced._due

    @classmethod
    def settings_for(
        cls, component: ComponentInventory, state: State, place: Location | None
    ) -> OnDemandSettings | None:
        hooks = cls.among(component.hook_sets)
        if component.is_sharded:  # FSDP2 streams its blocks.
            state = attrs.evolve(state, stream_blocks=0)
        if state.place is None and hooks is not None:
            return attrs.evolve(
                hooks.settings,
                stream_blocks=state.stream_blocks or 0,
                disk_blocks=state.disk_blocks or 0,
                stream_trainable=bool(state.stream_trainable),
                trains=hooks.settings.trains or state.trains,
            )
        if state.place != Place.ON_DEMAND or place is None or not devices.is_accelerator(place):
            return None
        return OnDemandSettings(
            home=place,
            waits=state.waits or Place.HOST,
            stream_blocks=state.stream_blocks or 0,
            disk_blocks=state.disk_blocks or 0,
            stream_trainable=bool(state.stream_trainable),
            trains=state.trains,
            is_here=hooks is not None and hooks.settings.is_here,
        )

    def may_leave(self) -> bool:
        if self._outermost is not None and not torch_private.is_being_called(self._outermost):
            self.reset()  # Ctrl-C cut that call short.
        is_needed = self._outermost is not None or len(self._due) > 0
        return self.is_open and self.settings.is_here and not is_needed

    def _put_hooks_on(self, component: ComponentInventory) -> None:
        is_here = self.settings.is_here
        holders = {id(ref.holder) for ref in component.refs if is_here or ref.tensor.is_cpu}

        def needs_visit(module: nn.Module) -> bool:
            return any(id(each) in holders for each in module.modules())

        for root in component.roots:
            if is_here:
                self.hook(root, self._pre_root_forward, self._post_forward)
                for module in filter(needs_visit, self._entrances(root)):
                    self._inner.hook(module, self._pre_forward, self._post_forward)
            else:
                self.hook(root, self._come)
                for module in filter(needs_visit, list(root.modules())[1:]):
                    self._inner.hook(module, self._come)
                self._show_device(root)
            moving = [t for t in (*root.parameters(), *root.buffers()) if not t.requires_grad]
            self.hide_from_ddp(root, moving)

    def _entrances(self, root: nn.Module) -> list[nn.Module]:
        """The modules below a root at which a call may begin."""
        model = peft.base_model(root)
        found = {model, *model.children(), *root.children(), *self._came_by}
        return [module for module in list(root.modules())[1:] if module in found]

    def _show_device(self, root: nn.Module) -> None:
        """A pipeline takes its device from the first parameter, even if that is released."""
        first = next(root.parameters(), None)
        if first is not None and spans.has_bytes(first) and not first.numel():
            self._empty_firsts.append(first)
            first.data = first.data.to(self.settings.home)

    def reset(self) -> None:
        self._outermost = self._backward = None

    def close(self) -> None:
        for first in self._empty_firsts:
            if not first.numel():
                first.data = first.data.cpu()
        self._inner.close()
        super().close()

    def _report_call(self) -> None:
        if self.on_call is None:
            raise StateError(
                f"a transition of {self._name!r} was cut short. Apply the phase again."
            )
        self.on_call(self)

    def _come(self, module: nn.Module) -> None:
        before = own_pre_hooks(module)
        self._came_by.add(module)
        self._report_call()
        # Torch listed this call's pre-hooks before the component came, so it skips the new ones.
        for hook in own_pre_hooks(module):
            if hook not in before:
                hook(module)

    def _pre_root_forward(self, root: nn.Module) -> None:
        self.reset()  # Ctrl-C may have cut the last call short.
        self._pre_forward(root)

    def _pre_forward(self, module: nn.Module) -> None:
        if self._outermost is not None:
            return
        if not torch_private.in_backward():  # A checkpoint's recomputation sends nobody away.
            self._report_call()  # Another one may have had to stay when this one came.
        self._outermost = id(module)

    def _post_forward(self, module: nn.Module, output: Any) -> None:
        if self._outermost is None:
            return
        for node in output_nodes(output):
            self._backward = self._backward or _Backward(self._due)
            node.register_prehook(self._backward.begin)
        if self._outermost == id(module):
            self.reset()
