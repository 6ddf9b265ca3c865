"""What a script that does not know of the other ranks must not do to a model."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.libraries import overrides, torch_parallel, torch_private, wrappers
from placement.runtime.modules.hooks import HookSet, OutsideGraphs
from placement.runtime.modules.inventory import ComponentInventory

Convert = Callable[[torch.Tensor], torch.Tensor]

_OWNER = "sharded"
_MERGING = ("fuse_lora", "merge_adapter", "merge_and_unload", "fuse_qkv_projections")


class NoSecondDDP(HookSet):
    """Refuses a wrapper around one component. Two reducers would race on the same gradients.

    It calls `before_forward`, a method of what averages them. So that lives and goes on, if the
    script drops its Placer.
    """

    def __init__(self, component: ComponentInventory, before_forward: Callable[[], None]) -> None:
        super().__init__()
        self._before_forward = before_forward
        self._name, self._roots = component.name, weakref.WeakSet(component.roots)
        if component.under_ddp:
            self._refuse()
        for root in component.roots:
            self.will_hook(root)
            root.register_forward_pre_hook(OutsideGraphs(self, root, self._pre_forward))
            wrappers.refuse_ddp(root, self._refuse)

    def close(self) -> None:
        for root in self._roots:
            wrappers.refuse_ddp(root, None)
        super().close()

    def _pre_forward(self, root: nn.Module) -> None:
        # The wrapper may have been built earlier, or around a module that holds this one.
        if torch_parallel.is_inside_ddp() and any(w.requires_grad for w in root.parameters()):
            self._refuse()
        self._before_forward()

    def _refuse(self) -> NoReturn:
        raise StateError(
            f"{self._name!r} is being wrapped in DDP, and the plan's `parallel` already averages "
            "its gradients. Remove one of the two. With accelerate, leave the model out of "
            "prepare(), and call prepare_model(model, evaluation_mode=True), which wraps nothing."
        )


class ShardGuards(HookSet):
    """Hooks on one sharded component. `meet` has the ranks agree before each of its calls."""

    def __init__(self, component: ComponentInventory, meet: Callable[[str], object]) -> None:
        super().__init__()
        self._name, self._meet = component.name, meet
        self._roots = weakref.WeakSet(component.roots)
        self._has_grad = False
        """Whether the model's latest call had."""
        self._reentrant = weakref.WeakSet[nn.Module]()
        """The blocks that ran without grad inside such a call."""
        for root in component.roots:
            self.hook(root, self._pre_forward)
            # Its owner is no set of hooks, or the marks would take it for their own.
            overrides.add(root, torch_private.CONVERT, self._convert_model, _OWNER)
            overrides.add(root, "zero_grad", _zero_grad, self)
            for method in (name for name in _MERGING if hasattr(type(root), name)):
                overrides.add(root, method, functools.partial(self._refuse, method), self)
            for block in list(root.modules())[1:]:
                if wrappers.is_sharded(type(block)):
                    self._hook_block(block, root)

    def _hook_block(self, block: nn.Module, root: nn.Module) -> None:
        before = functools.partial(self._pre_block, weakref.ref(root))
        # Autocast would keep its copy of every fp32 weight, whole, until its region ends.
        self.hook(block, before, lambda *_: torch.clear_autocast_cache())
        for layer in block.modules():
            if any(map(torch_parallel.is_dtensor, layer.parameters())) or layer is block:
                self.will_hook(layer)
                overrides.add(layer, torch_private.CONVERT, self._convert_block, self)

    def close(self) -> None:
        for root in self._roots:
            overrides.remove(root, _OWNER)
        super().close()

    def _pre_forward(self, root: nn.Module) -> None:
        if not torch_private.in_backward():
            torch_parallel.end_failed_backward(root)
            if torch_parallel.has_failed_backward(root):
                raise StateError(
                    f"a backward of {self._name!r} has failed, and this torch's FSDP2 cannot go on "
                    "after that. Resume from a checkpoint, or upgrade torch."
                )
            self._has_grad = torch.is_grad_enabled()
            self._meet(f"call {self._name!r} with{'' if torch.is_grad_enabled() else 'out'} grad")

    def _pre_block(self, root: Callable[[], Any], block: nn.Module) -> None:
        """FSDP2 would lose the gradients of a block's second call under a reentrant checkpoint."""
        torch_parallel.start_as_root(root())
        if torch_private.in_backward():
            if block in self._reentrant:
                torch_parallel.expect_a_new_backward(block)
        elif torch.is_grad_enabled():
            self._reentrant.discard(block)
        elif self._has_grad:
            self._reentrant.add(block)

    def _convert_model(
        self, root: nn.Module, convert_all: Any, convert: Convert, *args: Any, **kwargs: Any
    ) -> Any:
        """A cast is refused before it has changed any layer."""
        for block in root.modules():
            if block is not root and wrappers.is_sharded(type(block)):
                self._convert_block(block, convert_all, convert)
        return convert_all(convert, *args, **kwargs)

    def _convert_block(
        self, block: nn.Module, convert_all: Any, convert: Convert, *args: Any, **kwargs: Any
    ) -> nn.Module:
        """The plan says where a block and its layers are, so `.to(device)` leaves them there."""
        for dtype in {weight.dtype for weight in block.parameters()}:
            if convert(torch.empty(0, dtype=dtype)).dtype != dtype:
                self._refuse("a cast")
        return block

    def _refuse(self, what: str, *_: Any, **__: Any) -> None:
        raise StateError(
            f"{self._name!r} is sharded, and {what} would replace weights that FSDP2 holds. Do "
            "that in `prepare` or before the first phase, or use `parallel: replicate`."
        )


def _zero_grad(root: nn.Module, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A block in which a backward has failed shows its gathered weights, and not its shards."""
    if not torch_private.in_backward():
        torch_parallel.end_failed_backward(root)
    zero_grad(*args, **kwargs)
