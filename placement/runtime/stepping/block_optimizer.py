"""One part's step on the device, with the visit of whatever it has on the host."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence

import torch
from torch.profiler import record_function

from placement.runtime.libraries import torch_private
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.shuttle import Cargo, Shuttle
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.optimizers import state_of
from placement.runtime.stepping.parts import Narrowing, Part
from placement.runtime.stepping.pieces import Piece
from placement.runtime.stepping.rounding import StochasticRounding


class BlockOptimizer:
    """Steps an optimizer part by part. What came from the host for a step returns there.

    That is the part's state, and for a `Piece` its weights and gradients too. The host may read
    them only after `drain`. It holds the optimizer weakly.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        host: HostMemory,
        on_host: bool,
        rounding: StochasticRounding,
    ) -> None:
        """With `on_host`, all of the state travels, and otherwise that of streamed blocks."""
        self._optimizer, self._host, self._on_host = weakref.ref(optimizer), host, on_host
        self._narrowing, self._rounding = Narrowing(), rounding
        self._shuttles: dict[torch.device, Shuttle] = {}
        self._visit: tuple[Shuttle, Part | Piece, Sequence[torch.Tensor]] | None = None
        """Whose state may be on the device now."""

    def _shuttle_for(self, part: Part | Piece, parameter: torch.Tensor) -> Shuttle | None:
        if isinstance(part, Piece):
            device = part.card
        elif not parameter.is_cpu and (self._on_host or part.is_streamed):
            device = parameter.device
        else:
            return None
        if device not in self._shuttles:
            self._shuttles[device] = Shuttle(device, self._host)
        return self._shuttles[device]

    def _state(self, parameters: Sequence[torch.Tensor]) -> dict[Hashable, torch.Tensor]:
        optimizer = self._optimizer()
        refs = state_of(optimizer, self._host, set(map(id, parameters))) if optimizer else ()
        return {ref.key: ref.tensor for ref in refs}

    def _cargo(self, part: Part | Piece, parameters: Sequence[torch.Tensor]) -> Cargo:
        state = self._state(parameters)
        return part.cargo | state if isinstance(part, Piece) else state

    def prefetch(self, part: Part | Piece, parameters: Sequence[torch.Tensor]) -> None:
        if shuttle := self._shuttle_for(part, parameters[0]):
            with plain_mode():
                shuttle.prefetch(part, self._cargo(part, parameters))

    def step(self, part: Part | Piece, parameters: Sequence[torch.Tensor]) -> None:
        """`parameters` are of this part, and on one device."""
        optimizer, shuttle = self._optimizer(), self._shuttle_for(part, parameters[0])
        if optimizer is None:
            return
        with record_function(f"placement.step {part.name}"), plain_mode():
            try:
                if shuttle:
                    self._visit = (shuttle, part, parameters)
                    shuttle.bring(part, self._cargo(part, parameters))
                if isinstance(part, Piece):
                    part.note_arrival()
                for batch in self._rounding.batches(parameters):
                    self._rounding.widen(optimizer, batch)
                    with torch_private.as_scripts_see():
                        self._narrowing.step(optimizer, batch)
                    self._rounding.narrow(optimizer)
                _unshare_code_books(optimizer, parameters)
            finally:
                self._rounding.narrow(optimizer)
                self._end_visit()

    def _end_visit(self) -> None:
        if self._visit is not None:
            shuttle, part, parameters = self._visit
            with plain_mode():
                if isinstance(part, Piece):
                    shuttle.send_back(part, self._state(parameters), part.copies_home())
                    shuttle.disown(part.cargo)
                    part.go_home()
                else:
                    shuttle.send_back(part, self._state(parameters))
            self._visit = None

    def drain(self) -> None:
        """Wait for what is on its way, and finish what Ctrl-C cut short."""
        if (optimizer := self._optimizer()) is not None:
            self._narrowing.restore(optimizer)
            self._rounding.narrow(optimizer)
        self._end_visit()
        for shuttle in self._shuttles.values():
            shuttle.drain()


def _unshare_code_books(
    optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]
) -> None:
    """bitsandbytes gives all parameters the same two tables, and parts come and go separately."""
    copies = {id(table): None for table in getattr(optimizer, "name2qmap", {}).values()}
    for parameter in parameters if copies else ():
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if id(value) in copies:
                if copies[id(value)] is None:
                    copies[id(value)] = value.clone()
                state[key] = copies[id(value)]
