"""Loading an optimizer's state as it was saved: on the host if it lives there, and not rounded."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from placement.runtime.away.classes import plain_class
from placement.runtime.libraries.torch_parallel import is_dtensor
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.optimizers import parameters_of


def load_state_as_saved(
    on_host: bool,
    is_rounded: Callable[[torch.Tensor], bool],
    optimizer: torch.optim.Optimizer,
    load: Callable[..., None],
    state_dict: dict[str, Any],
    **options: Any,
) -> None:
    """Overrides `load_state_dict`, which gives all state its parameter's device and dtype.

    That would fill the card if the state lives `on_host`. It would also round the fp32 state of
    a 16-bit weight that `is_rounded`, so that a resumed run had other bits. It is an override since
    bitsandbytes' method runs no hooks.
    """
    if on_host and "move_to_device" in inspect.signature(load).parameters:
        options["move_to_device"] = False
    numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
    state, withheld = dict(state_dict["state"]), []
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=False):
        if number not in state or not (on_host or is_rounded(parameter)):
            continue
        state[number] = dict(state[number])
        for key, value in state[number].items():
            # An empty tensor in its place shows where the optimizer would put it.
            is_plain = plain_class(value) is torch.Tensor or is_dtensor(value)
            if is_plain and (value.ndim or is_rounded(parameter)) and key != "step":
                withheld.append((parameter, key, value))
                state[number][key] = torch.empty(0, dtype=value.dtype, device=CPU)
    load(state_dict | {"state": state}, **options)
    for parameter, key, value in withheld:
        chosen = optimizer.state[parameter][key]
        device = CPU if on_host and value.ndim else chosen.device
        dtype = value.dtype if is_rounded(parameter) else chosen.dtype
        with plain_mode():
            optimizer.state[parameter][key] = value.detach().to(device, dtype)
