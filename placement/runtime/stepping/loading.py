"""Loading an optimizer's state that lives on the host, without it passing through the device."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from placement.runtime.memory.devices import CPU


class LoadOnHost:
    """Two hooks around `load_state_dict`, which would put all of the state beside its parameters.

    The first gives torch an empty tensor in place of each real one. The second puts the real ones
    in, on the host, with the dtype that torch chose. Between the two, this holds them.
    """

    def __init__(self) -> None:
        self._withheld: list[tuple[torch.Tensor, str, torch.Tensor]] = []

    def hook(self, optimizer: torch.optim.Optimizer) -> list[RemovableHandle]:
        return [
            optimizer.register_load_state_dict_pre_hook(self._before),
            optimizer.register_load_state_dict_post_hook(self._after, prepend=True),
        ]

    def _before(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        state, self._withheld = dict(saved["state"]), []
        for number, parameter in zip(numbers, parameters, strict=False):
            if number not in state or parameter.is_cpu:
                continue
            state[number] = dict(state[number])
            for key, value in state[number].items():
                if type(value) is torch.Tensor and value.ndim:
                    self._withheld.append((parameter, key, value))
                    state[number][key] = value.new_empty(0)
        return saved | {"state": state}

    def _after(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter, key, value in self._withheld:
            state = optimizer.state[parameter]
            state[key] = value.to(CPU, state[key].dtype)
        self._withheld = []
