"""Saved-tensor hooks that are opened and closed from module hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from placement.runtime.libraries import torch_private

Thunk = Callable[[], torch.Tensor]


class SavedTensors:
    """Takes over the saved tensors that `claim` wants, and passes the rest to the hooks outside.

    Torch runs only the innermost pair of hooks, so without passing on, checkpointing and
    activation offload would stop working inside a streamed block.
    """

    def __init__(self) -> None:
        self._open: list[Any] = []

    def open(self, claim: Callable[[torch.Tensor], Thunk | None]) -> None:
        outer = torch_private.innermost_saved_tensor_hooks()

        def pack(tensor: torch.Tensor) -> Thunk:
            if (thunk := claim(tensor)) is not None:
                return thunk
            if outer is None:
                return _kept(tensor)
            outer_pack, outer_unpack = outer
            return functools.partial(outer_unpack, outer_pack(tensor))

        context = torch.autograd.graph.saved_tensors_hooks(pack, lambda thunk: thunk())
        context.__enter__()
        self._open.append(context)

    def close(self) -> None:
        """Close what is open. Ctrl-C skips a module's closing hook, so there may be several."""
        while self._open:
            self._open.pop().__exit__()


def _kept(tensor: torch.Tensor) -> Thunk:
    # Holding an output itself would make a cycle. Hooks also turn autograd's own check off.
    alias, version = tensor.detach(), torch_private.version(tensor)

    def unpack() -> torch.Tensor:
        if torch_private.version(alias) != version:
            raise RuntimeError("a tensor needed for backward was modified by an inplace operation")
        return alias

    return unpack
