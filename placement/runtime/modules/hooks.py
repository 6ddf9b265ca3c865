"""The base of what we leave on a module: removable hooks, and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from placement.runtime.libraries import torch_private


class HookSet:
    """Something of ours that lives on a module's hooks, where any Placer finds it again.

    There is no global table: each pre-hook points back at its set, and the inventory reads that.
    After `close`, the module has no trace of it.
    """

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    @classmethod
    def among(cls, hook_sets: Iterable[HookSet]) -> Self | None:
        return next((found for found in hook_sets if isinstance(found, cls)), None)

    def close(self) -> None:
        """Remove every hook."""
        for handle in self._handles[::-1]:
            handle.remove()
        self._handles.clear()

    def hook(
        self,
        module: nn.Module,
        before: Callable[[], None],
        after: Callable[[Any], None] | None = None,
    ) -> None:
        """Run `before` ahead of the module's forward, and `after` on its output, come what may."""
        # A deep copy of the module shares these functions, and the id tells the two apart.
        own = id(module)

        def pre_hook(called: nn.Module, args: Any) -> None:
            _eagerly(called, own, before)

        def post_hook(called: nn.Module, args: Any, output: Any) -> None:
            _eagerly(called, own, after, output)

        vars(pre_hook)["placement"] = (self, own)
        self._handles.append(module.register_forward_pre_hook(pre_hook, prepend=True))
        if after:
            self._handles.append(module.register_forward_hook(post_hook, always_call=True))


def hook_sets_on(module: nn.Module) -> list[HookSet]:
    found = []
    for hook in torch_private.forward_pre_hooks(module):
        hook_set, module_id = getattr(hook, "placement", (None, None))
        if hook_set is not None and module_id == id(module):
            found.append(hook_set)
    return found


def _call(called: nn.Module, own: int, function: Any, *args: Any) -> None:
    if id(called) == own:
        function(*args)


# Compiled blocks must not trace what rebinds their weights.
_eagerly = torch.compiler.disable(_call)
