"""Saved-tensor hooks that are opened and closed from module hooks.

[Note: the stack of saved-tensor hooks]
Torch keeps a stack of these per thread, and runs only the innermost pair. Whoever pushed a pair,
such as checkpointing, later pops the top without looking at it. Ctrl-C skips a module's closing
hook, so a pair that we had pushed would be popped in place of theirs, and theirs would stay.

So ours takes the place of the innermost pair, passes on to it what it does not want, and puts it
back at the end. If that end never comes, the owner's pop removes ours, and the stack is right. Only
where the stack was empty is ours left behind. It changes no value there, and `remove_all` finds it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import torch

from placement.runtime.libraries import torch_private

Thunk = Callable[[], torch.Tensor]
Claim = Callable[[torch.Tensor], Thunk | None]


class _Pack:
    """Our `pack` hook. Once it is closed it has no `claim`, and passes everything on."""

    def __init__(self, claim: Claim) -> None:
        self.claim: Claim | None = claim
        self.outer = torch_private.innermost_saved_tensor_hooks()

    def __call__(self, tensor: torch.Tensor) -> Thunk:
        if self.claim is not None and (thunk := self.claim(tensor)) is not None:
            return thunk
        if self.outer is None:
            alias = tensor.detach()  # Holding an output itself would make a cycle.
            return unless_modified(alias, lambda: alias, "a tensor")
        outer_pack, outer_unpack = self.outer
        return functools.partial(outer_unpack, outer_pack(tensor))


class SavedTensors:
    """Takes over the saved tensors that `claim` wants, from `open` until `close`."""

    def __init__(self) -> None:
        self._pack: _Pack | None = None

    def open(self, claim: Claim) -> None:
        self.close()
        self._pack = _Pack(claim)
        torch_private.replace_saved_tensor_hooks((self._pack, operator.call))

    def close(self) -> None:
        if self._pack is not None:
            self._pack.claim = None
            while (pack := _innermost()) is not None and pack.claim is None:
                torch_private.replace_saved_tensor_hooks(pack.outer)
            self._pack = None


def remove_all() -> None:
    """Take off what an interrupted forward left on this thread, whichever model it was of."""
    while (pack := _innermost()) is not None:
        pack.claim = None
        torch_private.replace_saved_tensor_hooks(pack.outer)


def _innermost() -> _Pack | None:
    hooks = torch_private.innermost_saved_tensor_hooks()
    return hooks[0] if hooks and isinstance(hooks[0], _Pack) else None


def unless_modified(tensor: torch.Tensor, fetch: Thunk, what: str) -> Thunk:
    """Make autograd's own check of a saved tensor, which hooks turn off, ahead of `fetch`."""
    version = torch_private.version(tensor)

    def checked() -> torch.Tensor:
        if torch_private.version(tensor) != version:
            raise RuntimeError(f"{what} needed for backward was modified by an inplace operation")
        return fetch()

    return checked
