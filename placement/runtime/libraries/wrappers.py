"""Modules that wrap or manage others: DDP, `torch.compile`, FSDP and the offloaders."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from placement.runtime.libraries import torch_private

_INSERTED = re.compile(
    rf"(?<![^.])({torch_private.COMPILED_MODULE}|{torch_private.CHECKPOINTED_MODULE})\."
)
SHARDED_BY_US = "is_sharded_by_placement"
"""An attribute of the class of each module that `parallel: shard` has given to FSDP2."""
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module inside a DDP or compile wrapper."""
    name = "module" if isinstance(module, _PARALLEL) else torch_private.COMPILED_MODULE
    children = torch_private.own_children(module)
    return children[name] if name in children else None  # noqa: SIM401  A scripted one has no `get`.


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := wrapped(module)) is not None:
        module = inner
    return module


class _Ignored(list[str]):
    """The names for DDP to ignore. A copy of the module does not stream, and gets none of ours."""

    def __init__(self, own: Iterable[str], ours: Iterable[str]) -> None:
        self._own = list(own)
        super().__init__([*self._own, *ours])

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._own,)


def hide_from_ddp(root: nn.Module, tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """DDP refuses a module with tensors on two devices, unless it is told to ignore some.

    Return a function that undoes this, and that does not keep the module alive.
    """
    hidden, attribute = {id(tensor) for tensor in tensors}, torch_private.DDP_IGNORED
    named = [*root.named_parameters(), *root.named_buffers()]
    own = vars(root).get(attribute)
    if isinstance(own, _Refusal):
        return lambda: None
    names = [name for name, tensor in named if id(tensor) in hidden]
    vars(root)[attribute] = _Ignored(getattr(root, attribute, ()), names)

    reference = weakref.ref(root)

    def undo() -> None:
        if (module := reference()) is not None:
            vars(module).pop(attribute, None)
            if own is not None:
                vars(module)[attribute] = own

    return undo


class _Refusal:
    """Stands where DDP's constructor looks for names to ignore. A copy of the module has none."""

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        self._refuse = refuse

    def __iter__(self) -> NoReturn:
        self._refuse()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def refuse_ddp(root: nn.Module, refuse: Callable[[], NoReturn] | None) -> None:
    """Have any DDP that is built around this module call `refuse`. `None` undoes that."""
    if refuse is not None:
        vars(root)[torch_private.DDP_IGNORED] = _Refusal(refuse)
    elif isinstance(vars(root).get(torch_private.DDP_IGNORED), _Refusal):
        del vars(root)[torch_private.DDP_IGNORED]


def is_ddp(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel)


def process_group_is_active() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def original_name(name: str) -> str:
    return _INSERTED.sub("", name)


def is_sharded(cls: type) -> bool:
    return any(base.__name__ in ("FSDPModule", "FullyShardedDataParallel") for base in cls.__mro__)


def offloader(attribute: str, value: Any) -> str | None:
    """The offloader that this attribute of a module belongs to, if any."""
    if attribute == "_hf_hook":
        return "accelerate's offload hooks"
    if attribute in ("_memory_manager", "_layer_memory_manager"):
        return "ai-toolkit's layer offloading"
    if attribute == "_diffusers_hook" and any("offloading" in name for name in value.hooks):
        return "diffusers' group offloading"
    return None


def reshard(modules: Iterable[Any]) -> None:
    """FSDP2 forgets a freeze that is made while it is unsharded. This uses no collective."""
    for module in modules:
        if is_sharded(type(module)) and hasattr(module, "reshard"):
            module.reshard()


def inner_optimizer(optimizer: Any) -> torch.optim.Optimizer | None:
    """The optimizer inside any number of wrappers, such as accelerate's."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer if isinstance(optimizer, torch.optim.Optimizer) else None
