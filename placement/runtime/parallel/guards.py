"""What a script that does not know of the shards must not do to a sharded model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.libraries import overrides, torch_parallel, torch_private, wrappers
from placement.runtime.modules.hooks import HookSet
from placement.runtime.modules.inventory import ComponentInventory

_MERGING = ("fuse_lora", "merge_adapter", "merge_and_unload", "fuse_qkv_projections")


class ShardGuards(HookSet):
    """Hooks on one sharded component. `meet` has the ranks agree before each of its calls."""

    def __init__(self, component: ComponentInventory, meet: Callable[[str], object]) -> None:
        super().__init__()
        self._name, self._meet = component.name, meet
        self._on_loading = []
        for root in component.roots:
            self.hook(root, self._pre_forward)
            self._on_loading.append(root.register_load_state_dict_pre_hook(_pre_load))
            for method in (name for name in _MERGING if hasattr(type(root), name)):
                overrides.add(root, method, functools.partial(self._refuse, method), self)
        for block in component.modules:
            if wrappers.is_sharded(type(block)) and block not in component.roots:
                # Autocast would keep its copy of every fp32 weight, whole, until its region ends.
                self.hook(block, None, lambda *_: torch.clear_autocast_cache())
                overrides.add(block, torch_private.CONVERT, self._convert, self)

    def close(self) -> None:
        for handle in self._on_loading:
            handle.remove()
        super().close()

    def _pre_forward(self, _: nn.Module) -> None:
        if not torch_private.in_backward():
            self._meet(f"call {self._name!r} with{'' if torch.is_grad_enabled() else 'out'} grad")

    def _convert(
        self, block: nn.Module, _: Any, convert: Callable[..., Any], *a: Any, **k: Any
    ) -> Any:
        """The plan says where a block is, so `model.to(device)` leaves it there."""
        for dtype in {weight.dtype for weight in block.parameters()}:
            if convert(torch.empty(0, dtype=dtype)).dtype != dtype:
                self._refuse("a cast")
        return block

    def _refuse(self, what: str, *_: Any, **__: Any) -> None:
        raise StateError(
            f"{self._name!r} is sharded, and {what} would replace weights that FSDP2 holds. Do "
            "that in `prepare` or before the first phase, or use `parallel: replicate`."
        )


def _pre_load(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    refuse_shards_of_others(state)


def refuse_shards_of_others(state: object) -> None:
    """`torch.save` on one rank stores only its shards, and they fit any other rank's shapes."""
    for value in filter(torch_parallel.is_dtensor, torch_private.tree_leaves(state)):
        mesh, here = value.device_mesh, torch.distributed.get_rank()
        if (mesh.get_coordinate()[0], mesh.size()) != (here, torch.distributed.get_world_size()):
            raise StateError(
                f"rank {here} was given the shards of rank {mesh.get_coordinate()[0]} of "
                f"{mesh.size()}. Save and load a sharded run with torch.distributed.checkpoint."
            )
