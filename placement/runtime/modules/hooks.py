"""The base of what we leave on a module: removable hooks, and nothing else."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self, TypeVar, cast

import torch
from torch import nn

from placement.runtime.libraries import overrides, torch_private, wrappers

Before = Callable[[Any], None]
"""It is given the module."""
After = Callable[[Any, Any], None]
"""It is given the module and its output, which is `None` after an error."""
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Resettable(Protocol):
    """Whatever holds state from an opening hook until a closing one, which may never run.

    Ctrl-C skips a module's closing hook, and a failed backward or step skips those of autograd and
    of the optimizer. So every transition resets all such state first, and so does the next pass.
    """

    def reset(self) -> None:
        """End whatever is under way or was cut short. Calling it again does no harm."""


class HookSet:
    """Something of ours that lives on a module's hooks, where any Placer finds it again.

    There is no global table: each pre-hook points back at its set, and the inventory reads that.
    After `close`, the module has no trace of it. A set that holds device memory must not refer to
    its modules strongly, or a model that is dropped would keep it until the collector runs.
    """

    def __init__(self) -> None:
        self._modules: list[weakref.ref[nn.Module]] = []
        self._show_to_ddp: list[Callable[[], None]] = []

    @classmethod
    def among(cls, hook_sets: Iterable[HookSet]) -> Self | None:
        return next((found for found in hook_sets if isinstance(found, cls)), None)

    @classmethod
    def all_among(cls, hook_sets: Iterable[HookSet]) -> list[Self]:
        return [found for found in hook_sets if isinstance(found, cls)]

    @classmethod
    def on(cls, optimizer: torch.optim.Optimizer) -> Self | None:
        """The set of this kind that any Placer has put on an optimizer's step."""
        hooks = torch_private.step_pre_hooks(optimizer)
        return cls.among(getattr(hook, "__self__", hook) for hook in hooks)

    def will_hook(self, module: nn.Module) -> None:
        """Call this before a hook goes on, so that `close` finds it whenever Ctrl-C comes."""
        self._modules.append(weakref.ref(module))

    def close(self) -> None:
        """Remove every hook, the first one last."""
        while self._show_to_ddp:
            self._show_to_ddp[-1]()
            self._show_to_ddp.pop()
        while self._modules:
            if (module := self._modules[-1]()) is not None:
                torch_private.remove_hooks(module, lambda h: getattr(h, "owner", None) is self)
                overrides.remove(module, self)
            self._modules.pop()

    def hook(self, module: nn.Module, before: Before | None, after: After | None = None) -> None:
        """Run `before` ahead of the module's forward, and `after` on its output.

        `after` also runs after an error, but not after Ctrl-C: torch skips it then.
        """
        self.will_hook(module)
        if before:
            module.register_forward_pre_hook(Hook(self, module, before), prepend=True)
        if after:
            hook = Hook(self, module, after, takes_output=True)
            module.register_forward_hook(hook, always_call=True)

    def hook_saving_and_loading(
        self, module: nn.Module, before: Before, before_load: Before | None = None
    ) -> None:
        self.will_hook(module)
        module.register_state_dict_pre_hook(Hook(self, module, before))
        module.register_load_state_dict_pre_hook(Hook(self, module, before_load or before))

    def hide_from_ddp(self, root: nn.Module, tensors: Iterable[torch.Tensor]) -> None:
        """Have DDP ignore these tensors of a model, until `close`."""
        self._show_to_ddp.append(wrappers.hide_from_ddp(root, tensors))

    def before_copy(self) -> None:
        """One of its modules is about to be pickled or copied deeply."""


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
        eagerly(self._call, module, *output)

    def _call(self, module: nn.Module, *output: Any) -> None:
        if id(module) == self.module_id:
            self.function(module, *output)

    def __reduce__(self) -> tuple[Any, ...]:
        self.owner.before_copy()
        # This takes any arguments and returns `None`. A file with it opens without our package.
        return getattr, (contextlib.nullcontext(), "__exit__")


class OutsideGraphs(Hook):
    """A hook that is not worth a break in a compiled graph."""

    def __call__(self, module: nn.Module, *details: Any) -> None:
        if not torch.compiler.is_compiling():
            self._call(module, *(details[-1:] if self._takes_output else ()))


class WeakCallback:
    """Calls a method while its object lives. It keeps neither that nor the `first` arguments alive.

    Every hook of ours on a parameter is one.
    """

    __torch_unserializable__ = True
    """Saving a parameter then leaves it out with no warning."""

    def __init__(self, method: Callable[..., None], *first: Any) -> None:
        self.method = weakref.WeakMethod(method)
        self._first = [weakref.ref(argument) for argument in first]

    def __call__(self, *args: Any) -> None:
        if (method := self.method()) is not None:
            method(*(argument() for argument in self._first), *args)


def gradient_hook_owners(weights: Iterable[torch.Tensor]) -> set[object]:
    """The objects of ours that are called once a gradient of any of these has been accumulated."""
    owners = set()
    for weight in weights:
        for hook in torch_private.post_accumulate_hooks(weight).values():
            if isinstance(hook, WeakCallback):
                owners.add(getattr(hook.method(), "__self__", None))
    return owners - {None}


def has_hooks_of_the_script(weight: torch.Tensor) -> bool:
    """On its gradient, before or after that is added to `.grad`."""
    hooks = torch_private.gradient_hooks(weight) | torch_private.post_accumulate_hooks(weight)
    return not all(isinstance(hook, WeakCallback) for hook in hooks.values())


def own_pre_hooks(module: nn.Module) -> list[Hook]:
    hooks = torch_private.forward_pre_hooks(module)
    return [hook for hook in hooks if isinstance(hook, Hook) and hook.module_id == id(module)]


def output_nodes(output: Any) -> list[Any]:
    """The autograd nodes of a forward's output, at which its backward begins."""
    tensors = torch_private.tree_leaves(output)
    return [tensor.grad_fn for tensor in tensors if getattr(tensor, "grad_fn", None) is not None]


def hook_sets_on_root(root: nn.Module) -> list[HookSet]:
    """A set that needs no hook is found through its override."""
    owner = overrides.owner_of(root, torch_private.CONVERT)
    return [owner] if isinstance(owner, HookSet) else []


def never_compiled(function: _Function) -> _Function:
    """For a hook on an optimizer, whose `step` the trainer may compile."""
    return cast(_Function, torch.compiler.disable(function))


def _call(function: Callable[..., None], *args: Any) -> None:
    function(*args)


# Compiled code must not trace what rebinds its weights. With `fullgraph`, torch quotes the reason.
eagerly = torch.compiler.disable(
    _call,
    reason="placement's hooks cannot be in a graph. Compile the blocks instead of the whole model, "
    "and apply the phase again afterwards.",
)
