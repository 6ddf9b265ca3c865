"""Offloading activations: what backward needs waits on the host."""

from __future__ import annotations

import weakref

import torch
from torch import nn

from placement.log import logger
from placement.plan.state import State
from placement.runtime.libraries import torch_private
from placement.runtime.memory.devices import Location
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.parking import Parked, Parking
from placement.runtime.memory.spans import Layout, has_bytes
from placement.runtime.modules.inventory import ComponentInventory, scan
from placement.runtime.offload.base import OffloadHooks, OffloadSettings, Selection
from placement.runtime.offload.saved_tensors import SavedTensors, Thunk

# A slice this much smaller than its storage is a sample of a cache that stays on the device.
_SLICE_RATIO = 16


class ActivationOffload(OffloadHooks[OffloadSettings]):
    """The hooks that send one component's saved tensors to the host during its forward.

    Between passes it holds only pools of pinned memory: autograd owns the parked copies.
    """

    def __init__(
        self,
        component: ComponentInventory,
        settings: OffloadSettings,
        selection: Selection,
        host: HostMemory,
    ) -> None:
        super().__init__(component, settings, selection, host)
        self._saved = SavedTensors()
        self._host = host
        self._parkings: dict[torch.device, Parking] = {}
        self._weights: set[int] = set()
        """The ids of the model's own storages, which are on the device anyway."""
        self._parked = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Parked]]()

    @classmethod
    def settings_for(
        cls, component: ComponentInventory, state: State, place: Location | None
    ) -> OffloadSettings | None:
        return OffloadSettings() if state.offload_activations else None

    def _put_hooks_on(self, component: ComponentInventory) -> None:
        for root in component.roots:
            self.hook(root, self._pre_forward, lambda *_: self.reset())
        logger.debug("%r offloads its activations", component.name)

    def reset(self) -> None:
        self._saved.close()
        self._parked.clear()
        for parking in self._parkings.values():
            parking.reset()

    def close(self) -> None:
        super().close()
        for parking in self._parkings.values():
            parking.close()

    def device_bytes(self, device: torch.device) -> int:
        return self._parkings[device].nbytes if device in self._parkings else 0

    def _pre_forward(self, root: nn.Module) -> None:
        self.reset()
        if torch.is_grad_enabled() and not torch_private.in_backward():
            with torch_private.as_stored():  # Or else a weight on disk would be read for this.
                tensors = [ref.tensor for ref in scan("", [root]).refs if has_bytes(ref.tensor)]
                self._weights = {torch_private.storage_id(t.untyped_storage()) for t in tensors}
            self._saved.open(self._park)

    def _park(self, tensor: torch.Tensor) -> Thunk | None:
        if tensor.is_cpu or not has_bytes(tensor) or not tensor.numel():
            return None
        storage, version = tensor.untyped_storage(), torch_private.version(tensor)
        is_weight = torch_private.storage_id(storage) in self._weights
        is_weight |= torch_private.is_of_a_parameter(tensor)  # One that FSDP2 has gathered.
        if is_weight or storage.nbytes() > _SLICE_RATIO * tensor.nbytes:
            return None
        if tensor.device not in self._parkings:
            self._parkings[tensor.device] = Parking(tensor.device, self._host)
        parking, known = self._parkings[tensor.device], self._parked.get(storage)
        parked = known() if known else None
        if parked is None or parked.version != version:
            parked = parking.park(tensor)
            self._parked[storage] = weakref.ref(parked)
        else:
            parking.note_use(parked)
        layout = Layout.of(tensor)
        return lambda: layout.over(parking.fetch(parked))
