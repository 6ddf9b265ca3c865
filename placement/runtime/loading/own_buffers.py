"""Keeping a module's buffers apart from the tensors of its loader.

After `load_state_dict(assign=True)`, a module's buffers are the state dict's own tensor objects.
Moving or releasing them would do the same to a loader that returns that dict.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from placement.runtime.libraries import torch_private


def unshare_buffers(roots: Iterable[nn.Module], loader: Any) -> None:
    """Give each buffer that the loader is seen to hold an object of its own, over the same bytes.

    The loader is not called, which could take minutes. What it holds out of sight is found when a
    release calls it, and is then parked.
    """
    dicts = [value for value in _bound_to(loader) if isinstance(value, Mapping)]
    held = {id(value) for state in dicts for value in state.values() if torch.is_tensor(value)}
    own: dict[int, torch.Tensor] = {}
    for module in (module for root in roots for module in root.modules()) if held else ():
        buffers = torch_private.own_buffers(module)
        for key, buffer in buffers.items():
            if id(buffer) in held:
                buffers[key] = own.setdefault(id(buffer), buffer.detach())


def _bound_to(loader: Any) -> list[Any]:
    """What a function names or has as defaults, a method's object, or a partial's arguments."""
    if inspect.isfunction(loader):
        try:
            named = inspect.getclosurevars(loader)
        except ValueError:  # It names a variable that has no value yet.
            return []
        return [*named.nonlocals.values(), *named.globals.values(), *(loader.__defaults__ or ())]
    return [getattr(loader, "__self__", None), *getattr(loader, "args", ())]
