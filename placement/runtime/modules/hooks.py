"""The base of what we leave on a module: removable hooks, and nothing else."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from placement.runtime.libraries import torch_private

Before = Callable[[Any], None]
"""It is given the module."""
After = Callable[[Any, Any], None]
"""It is given the module and its output, which is `None` after an error."""


class HookSet:
    """Something of ours that lives on a module's hooks, where any Placer finds it again.

    There is no global table: each pre-hook points back at its set, and the inventory reads that.
    After `close`, the module has no trace of it. A set that holds device memory must not refer to
    its modules strongly, or a model that is dropped would keep it until the collector runs.
    """

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    @classmethod
    def among(cls, hook_sets: Iterable[HookSet]) -> Self | None:
        return next((found for found in hook_sets if isinstance(found, cls)), None)

    def keep(self, handle: RemovableHandle) -> None:
        """Take a hook off at `close`."""
        self._handles.append(handle)

    def close(self) -> None:
        """Remove every hook."""
        while self._handles:
            self._handles[-1].remove()
            self._handles.pop()

    def hook(self, module: nn.Module, before: Before | None, after: After | None = None) -> None:
        """Run `before` ahead of the module's forward, and `after` on its output.

        `after` also runs after an error, but not after Ctrl-C: torch skips it then.
        """
        if before:
            hook = Hook(self, module, before)
            self.keep(module.register_forward_pre_hook(hook, prepend=True))
        if after:
            hook = Hook(self, module, after, takes_output=True)
            self.keep(module.register_forward_hook(hook, always_call=True))


class Hook:
    """One function on one module. In a pickle or a deep copy of the module, it does nothing."""

    def __init__(
        self,
        owner: HookSet,
        module: nn.Module,
        function: Callable[..., None],
        takes_output: bool = False,
    ) -> None:
        self.owner = owner
        self.module_id = id(module)
        """A shallow copy of the module shares its hooks, and this tells the two apart."""
        self.function = function
        self._takes_output = takes_output

    def __call__(self, module: nn.Module, *details: Any) -> None:
        output = details[-1:] if self._takes_output else ()
        _eagerly(self.function, self.module_id, module, *output)

    def __reduce__(self) -> tuple[Any, ...]:
        # This takes any arguments and returns `None`. A file with it opens without our package.
        return getattr, (contextlib.nullcontext(), "__exit__")


def hook_sets_on(module: nn.Module) -> list[HookSet]:
    hooks = torch_private.forward_pre_hooks(module)
    return [hook.owner for hook in hooks if isinstance(hook, Hook) and hook.module_id == id(module)]


def _call(function: Callable[..., None], own: int, module: nn.Module, *args: Any) -> None:
    if id(module) == own:
        function(module, *args)


# Compiled code must not trace what rebinds its weights. With `fullgraph`, torch quotes the reason.
_eagerly = torch.compiler.disable(
    _call,
    reason="placement's hooks cannot be in a graph. Compile the blocks instead of the whole model, "
    "and apply the phase again afterwards.",
)
