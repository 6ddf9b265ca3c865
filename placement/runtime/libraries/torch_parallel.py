"""The private names of torch.distributed that the package uses, as in `torch_private.py`.

It imports neither DTensor nor FSDP2, which a run on one card never needs.
"""

from __future__ import annotations

import datetime
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

LOCAL = "_local_tensor"
"""The attribute of a DTensor that has this rank's rows."""


def store_under(prefix: str) -> Any:
    """Keys of our own in the store through which the ranks found each other."""
    distributed: Any = torch.distributed
    return distributed.PrefixStore(prefix, distributed.distributed_c10d._get_default_store())


def _backends(group: Any) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def timeout_of(group: Any) -> datetime.timedelta:
    """How long its collectives wait, as whoever made it has chosen."""
    timeout: datetime.timedelta = max(backend.options._timeout for backend in _backends(group))
    return timeout


def collectives_started(group: Any) -> int:
    """It is the same on ranks that are in step. Any thread may ask."""
    return sum(backend._get_sequence_number_for_group() for backend in _backends(group))


def give_gloo_one_worker(group: Any, store: Any) -> None:
    """Every rank must call this, while no collective of the group is running.

    Each of gloo's workers notes its last collective's name in one string, without a lock. The name
    of a DTensor's gather is long enough to be on the heap, so two workers may free it twice, and
    the process crashes some time later. `new_group` takes no options for gloo.
    """
    distributed: Any = torch.distributed
    in_ram = group._get_backend(torch.device("cpu"))
    gloo = getattr(in_ram, "wrapped_pg", in_ram)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
    if not isinstance(gloo, distributed.ProcessGroupGloo):
        return
    options = gloo.options
    options._threads = 1
    serial = distributed.ProcessGroupGloo(store, group.rank(), group.size(), options)
    for device in group._device_types:
        if group._get_backend(device) is in_ram:
            # A group keeps the first backend that it was given of each type.
            group._register_backend(device, group.BackendType.UNDEFINED, serial)


def is_inside_ddp() -> bool:
    """Whether the forward of a DDP wrapper is running."""
    ddp: Any = nn.parallel.DistributedDataParallel
    return ddp._active_ddp_module is not None


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def local_rows(tensor: Any) -> torch.Tensor:
    """The very tensor that a DTensor holds. `to_local` may give a view of it."""
    local: torch.Tensor = tensor._local_tensor
    return local


def sharded_dim(tensor: Any) -> int:
    """It is 0 for a weight, and 1 for its transpose."""
    return int(tensor.placements[0].dim)


def own_rows(tensor: Any) -> slice:
    """Which rows of the whole those are. The last ranks may have fewer, or none."""
    mesh, count = tensor.device_mesh, tensor.shape[sharded_dim(tensor)]
    each, rank = -(-count // mesh.size()), mesh.get_local_rank()
    return slice(min(count, rank * each), min(count, (rank + 1) * each))


def sharded_like(like: Any, rows: torch.Tensor) -> Any:
    """A DTensor of these rows. `from_local` would move them to the card."""
    spec = like._spec
    meta = spec.tensor_meta._replace(dtype=rows.dtype)
    new_spec = type(spec)(spec.mesh, spec.placements, tensor_meta=meta)
    return type(like)(rows, new_spec, requires_grad=False)


def cut_like(weight: Any, value: torch.Tensor) -> torch.Tensor:
    """A whole tensor that goes with a sharded weight, as a shard. Any other is left as it is.

    A DTensor is given the weight's class, which has the guards.
    """
    if is_dtensor(weight) and is_dtensor(value):
        value.__class__ = type(weight)
    if not is_dtensor(weight) or is_dtensor(value) or value.shape != weight.shape:
        return value
    shard: torch.Tensor = sharded_like(weight, value.detach()[own_rows(weight)].clone())
    return shard


def share_rows(tensor: Any, other: Any) -> None:
    """Make one DTensor an alias of another."""
    tensor._local_tensor, tensor._spec = other._local_tensor.detach(), other._spec


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Clipping works on whole lists only of the classes in this one, where DTensor puts itself."""
    from torch.utils._foreach_utils import _foreach_supported_types

    _foreach_supported_types.append(cls)


class Shard(NamedTuple):
    """One weight that FSDP2 has sharded."""

    holder: nn.Module
    key: str
    weight: torch.Tensor
    padded: torch.Tensor
    """What FSDP2 sends: the memory of this rank's rows, flat, and as long on every rank."""
    is_offloaded: bool


def shards_of(module: Any) -> Iterator[Shard]:
    """Those that `fully_shard` of this very module took."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        for each in group.fsdp_params:
            place = each._module_info
            weight, padded = each.sharded_param, each._sharded_param_data
            yield Shard(place.module, place.param_name, weight, padded, each.offload_to_cpu)


def expect_a_new_backward(module: Any) -> None:
    """FSDP2 takes any call after a block's backward has begun for a mere recomputation."""
    state = module._get_fsdp_state()
    state._training_state = type(state._training_state).IDLE


def start_as_root(module: Any) -> None:
    """FSDP2 takes whichever module runs first for the root, and `vae.encode` passes that by."""
    module._get_fsdp_state()._lazy_init()


def has_failed_backward(root: Any) -> bool:
    """Asked outside any pass. FSDP2 would then never again reduce a gradient or free a block."""
    return bool(root._get_fsdp_state()._state_ctx.post_backward_final_callback_queued)


def end_failed_backward(root: Any) -> None:
    """Older releases have no way, and leave it failed."""
    if not (has_failed_backward(root) and hasattr(root, "reset_iter_state")):
        return
    root.reset_iter_state()
    for state in root._get_fsdp_state()._state_ctx.all_states:
        for group in state._fsdp_param_groups:
            for each in group.fsdp_params:
                if hasattr(each, "_unsharded_param"):  # No `zero_grad` reaches this.
                    each._unsharded_param.grad = None
