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

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from placement.runtime.libraries import torch_private

Thunk = Callable[[], torch.Tensor]
Claim = Callable[[torch.Tensor], Thunk | None]


class _Claimed(NamedTuple):
    fetch: Thunk


class _Pack:
    """Our `pack` hook, and its `unpack`. Once closed it has no `claim`, and passes everything on.

    What is passed on is not wrapped: a step saves thousands of tensors, and objects that live
    until backward set off Python's collector.
    """

    def __init__(self, claim: Claim) -> None:
        self.claim: Claim | None = claim
        self.outer = torch_private.innermost_saved_tensor_hooks()
        outer: torch_private.SavedTensorHooks = self.outer or (_pack_in_place, _unpack_in_place)
        self._outer_pack, self._outer_unpack = outer

    def __call__(self, tensor: torch.Tensor) -> object:
        if self.claim is not None and (fetch := self.claim(tensor)) is not None:
            return _Claimed(fetch)
        return self._outer_pack(tensor)

    def unpack(self, packed: Any) -> torch.Tensor:
        return packed.fetch() if type(packed) is _Claimed else self._outer_unpack(packed)


def _pack_in_place(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """What autograd does without hooks. Holding an output itself would make a cycle."""
    alias = tensor.detach()
    return alias, torch_private.version(alias)


def _unpack_in_place(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    alias, version = packed
    _check_version(alias, version, "a tensor")
    return alias


class SavedTensors:
    """Takes over the saved tensors that `claim` wants, from `open` until `close`."""

    def __init__(self) -> None:
        self._pack: _Pack | None = None

    def open(self, claim: Claim) -> None:
        self.close()
        self._pack = _Pack(claim)
        torch_private.replace_saved_tensor_hooks((self._pack, self._pack.unpack))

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


def unless_modified(weight: torch.Tensor, fetch: Thunk) -> Thunk:
    """Check a weight's version ahead of `fetch`."""
    version = torch_private.version(weight)

    def checked() -> torch.Tensor:
        _check_version(weight, version, "a weight")
        return fetch()

    return checked


def _check_version(tensor: torch.Tensor, version: int, what: str) -> None:
    """Autograd's own check of a saved tensor, which hooks turn off."""
    if torch_private.version(tensor) != version:
        raise RuntimeError(f"{what} needed for backward was modified by an inplace operation")
