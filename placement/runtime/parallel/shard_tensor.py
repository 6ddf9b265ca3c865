"""The class of a sharded weight, and of what a script computes from one.

A script that was written for one card goes wrong on a plain DTensor, and mostly in silence.
`.item()` of a norm is the rank's own part. `x.data = y` and `x[0] = y` change nothing. `torch.save`
stores the rank's own rows. This subclass does those as on one card, or refuses them by name.

Only what is known to be right runs on a rank's own rows. Anything else gets the gathered weight. A
result that is still cut across the ranks has this class too. Any other is a plain tensor, but for
a view that had to be gathered, which must not be written to.

Importing this file imports DTensor, which a run on one card never needs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from placement.errors import StateError
from placement.runtime.away import classes, on_host
from placement.runtime.away.classes import Function, tensors_among
from placement.runtime.libraries import torch_parallel, torch_private
from placement.runtime.libraries.torch_parallel import local_rows
from placement.runtime.libraries.torch_private import as_stored
from placement.runtime.memory import devices
from placement.runtime.parallel.ranks import joined

ReplaceRows = Callable[[torch.Tensor, torch.Tensor], None]

_READS = frozenset(
    """item tolist numpy __array__ __bool__ __int__ __index__ __float__ __complex__ is_nonzero
    allclose equal __contains__""".split()
)
_ON_ROWS = frozenset(
    """data clone copy_ zero_ fill_ cpu cuda type_as pin_memory record_stream new_empty empty_like
    zeros_like ones_like full_like sum mean norm linalg_vector_norm amax amin any all""".split()
)
"""Beside views, and what works value by value."""
_RESHAPING = frozenset({"flatten", "ravel", "view", "view_as", "reshape", "reshape_as"})
"""DTensor cannot do these where the ranks have unlike counts of rows."""
_TO_SAVE = (
    "Call save_pretrained or torch.distributed.checkpoint on every rank, take full_tensor() on "
    "every rank and save that on one, or use `parallel: replicate`."
)


class ShardTensor(DTensor):
    """A DTensor over our ranks. Our own code sees a plain one, under `as_stored`."""

    # It has no `__slots__` of its own, since `async_save` copies those that a class shows.
    answers_before_marks = True

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if classes.name_of(func) == "grad" and func is not torch.autograd.grad:
            # FSDP2 makes it a plain DTensor. This is the short way, as each step reads it often.
            with as_stored():
                if isinstance(gradient := args[0].grad, DTensor):
                    adopt(gradient)
            return gradient
        if any(hasattr(each, "is_absent") for each in types):
            return NotImplemented  # Its class reads it, and then calls again.
        with as_stored():
            if classes.needs_no_values(func):
                return func(*args, **kwargs or {})
            return _call(func, types, args, kwargs or {})

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        if self.is_leaf:
            raise StateError(
                "FSDP2 would never call this hook on a sharded weight. Use "
                "register_post_accumulate_grad_hook, or `parallel: replicate`."
            )
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.ndim else self.item(), spec)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse_pickling()

    def storage(self) -> NoReturn:
        """safetensors asks for this."""
        raise StateError(f"no rank has the whole of a sharded weight to save. {_TO_SAVE}")


torch_parallel.allow_foreach(ShardTensor)


def refuse_pickling() -> NoReturn:
    raise StateError(f"only this rank's rows of a sharded weight would be saved. {_TO_SAVE}")


def adopt(tensor: torch.Tensor, replace_rows: ReplaceRows | None = None) -> None:
    """`replace_rows` gives new memory to a weight that FSDP2 holds."""
    tensor.__class__ = ShardTensor
    if replace_rows is not None:
        vars(tensor)["replace_rows"] = replace_rows


def _call(func: Function, types: Sequence[type], args: Any, kwargs: Mapping[str, Any]) -> Any:
    name = classes.name_of(func)
    inputs = tensors_among([*args, *kwargs.values()])
    shards = [tensor for tensor in inputs if isinstance(tensor, DTensor)]
    targets = classes.written_by(name, args, kwargs)
    written = [tensor for tensor in targets if isinstance(tensor, DTensor)]
    if any(map(_is_gathered, written)):
        raise StateError(
            "these rows of a sharded weight were gathered from the ranks, so a write to them would "
            "be lost. Assign to the weight itself, as in `weight.data[:3] = 0`."
        )
    if name == "data=":
        return _assign(*args)
    if name == "grad=" and args[1] is not None:
        return func(args[0], torch_parallel.cut_like(*args).to(args[0].device))
    if name == "_foreach_copy_":  # DTensor has no rule for it, and diffusers' EMA calls it.
        with torch_private.as_scripts_see():
            return [target.copy_(source) for target, source in zip(*args[:2], strict=True)]
    if name in _READS:
        return classes.call_with(_values, func, args, kwargs)
    call = functools.partial(_call_across_devices, func, types, shards)
    if name == on_host.UNSCALE:
        return _unscale(call, *args)
    if written and not _works_on_rows(name):
        if len(written) > 1 or name.startswith("_fused"):
            raise StateError(
                f"{name} would write to several shards at once, and cannot work on a rank's own "
                "rows. Use calls that each write to one tensor, or `parallel: replicate`."
            )
        _write_whole(written[0], call, args, kwargs)
        return None if name == "__setitem__" else written[0]
    is_picking = name == "__getitem__" and len(inputs) > 1  # By a mask, or by indices.
    if name in _RESHAPING:
        result = classes.call_with(_replicated, func, args, kwargs)
    elif is_picking or not _works_on_rows(name) or (targets and not written):
        result = classes.call_with(_whole, call, args, kwargs)
    else:
        result = call(*args, **kwargs)
    if name == "_foreach_norm":
        return _reduced_together(result)
    given = set(map(id, inputs))
    return classes.replaced(lambda t: t if id(t) in given else _result(name, t, shards), result)


@functools.cache
def _works_on_rows(name: str) -> bool:
    """DTensor gets some of the rest wrong, such as `index_add_`, or `mse_loss` on uneven rows."""
    if name in _ON_ROWS or name.startswith(("_foreach_", "__")):
        return name != "__setitem__"
    operator = getattr(torch.ops.aten, name.removesuffix("_"), None)
    if operator is None:  # It is no computation, unless it is one of `nn.init`.
        return not name.endswith("_")
    overloads = [getattr(operator, each) for each in operator.overloads()]
    return any(each.is_view or torch.Tag.pointwise in each.tags for each in overloads)


def _call_across_devices(
    func: Function, types: Sequence[type], shards: Sequence[DTensor], /, *args: Any, **kwargs: Any
) -> Any:
    """A shard that is in RAM counts as on the card, as a streamed weight does."""
    if marked := [each for each in types if classes.is_marked_class(each)]:
        return marked[0].__torch_function__(func, marked, args, kwargs)  # type: ignore[attr-defined]
    if any(shard.is_cpu for shard in shards):
        tensors = tensors_among([*args, *kwargs.values()])
        return on_host.results_for(_card_of(shards[0])).compute(func, args, kwargs, tensors)
    return func(*args, **kwargs)


def _card_of(shard: DTensor) -> torch.device:
    return devices.by_name(shard.device_mesh.device_type)


def _result(name: str, tensor: torch.Tensor, sources: Sequence[DTensor]) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if name == "new_empty" and tensor.shape == sources[0].shape:
        return tensor  # `async_save` puts its copy of the rows into this, and saves it.
    is_alias = name in classes.ALIASING or torch_private.is_view(tensor)
    if not (is_alias or tensor.placements[0].is_shard()):
        return _whole(tensor)
    if is_alias and _memory_of(tensor) not in map(_memory_of, sources):
        tensor = _replicated(tensor)
    adopt(tensor)
    return tensor


def _reduced_together(norms: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Clipping takes the norm of every gradient, and one collective does for all of a kind."""
    kinds: dict[object, list[torch.Tensor]] = {}
    for norm in norms:
        if isinstance(norm, DTensor):
            kinds.setdefault((norm.device, norm.dtype, norm.placements), []).append(norm)
    wholes: dict[torch.Tensor, torch.Tensor] = {}
    for alike in kinds.values():
        wholes.update(zip(alike, _whole(torch.stack(alike)).unbind(), strict=True))
    return tuple(wholes.get(norm, norm) for norm in norms)


def _unscale(
    func: Function, gradients: Sequence[torch.Tensor], found_inf: torch.Tensor, factor: torch.Tensor
) -> None:
    """For a GradScaler, which must skip the step on every rank if any rank's rows overflowed."""
    func([local_rows(g) if isinstance(g, DTensor) else g for g in gradients], found_inf, factor)
    ranks = joined()
    ranks.meet("unscale its gradients")
    dist.all_reduce(found_inf, dist.ReduceOp.MAX, group=ranks.group)


def _memory_of(tensor: DTensor) -> int:
    return torch_private.storage_id(local_rows(tensor).untyped_storage())


def _is_gathered(tensor: DTensor) -> bool:
    return tensor.placements[0].is_replicate()


def _replicated(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor that is whole on every rank."""
    if not isinstance(tensor, DTensor) or _is_gathered(tensor):
        return tensor
    try:
        joined().meet("compute with a sharded weight")
    except StateError as error:
        raise StateError(
            "a norm, a sum or the like of a sharded weight needs every rank. Compute it on all "
            f"of them, and log it on one. Here, {error}"
        ) from None
    return tensor.redistribute(placements=[Replicate()])


def _values(tensor: torch.Tensor) -> torch.Tensor:
    """`torch.tensor([...])` reads its items with DTensor's dispatch off, so this needs none."""
    return local_rows(_replicated(tensor)) if isinstance(tensor, DTensor) else tensor


def _whole(tensor: Any) -> torch.Tensor:
    whole: torch.Tensor = tensor
    if isinstance(tensor, DTensor):
        whole = DTensor.to_local(_replicated(tensor))  # type: ignore[arg-type]
        if whole.requires_grad:
            whole.register_hook(_refuse_backward)
        on_host.results_for(_card_of(tensor)).mark(whole)
    return whole


def _refuse_backward(_: torch.Tensor) -> NoReturn:
    raise StateError(
        "the loss reads a sharded weight outside its block's forward, and FSDP2 may be writing "
        "that gradient at the same time. For a penalty, use the optimizer's weight_decay, add to "
        "`.grad` after backward, or use `parallel: replicate`."
    )


def _assign(tensor: DTensor, value: torch.Tensor) -> None:
    """`tensor.data = value`. An alias that was taken before keeps the old values."""
    value = torch_parallel.cut_like(tensor, value)
    replace_rows = vars(tensor).get("replace_rows")
    is_alike = value.shape == tensor.shape and getattr(value, "placements", ()) == tensor.placements
    if not is_alike or (replace_rows and value.dtype != tensor.dtype):
        raise StateError(
            "a sharded weight cannot be given another shape or dtype. Do that in `prepare` or "
            "before the first phase, or use `parallel: replicate`."
        )
    if replace_rows:
        replace_rows(tensor, local_rows(value))
    else:
        torch_parallel.share_rows(tensor, value)
        torch_private.set_wrapper_device(tensor, value.device, value.dtype)


def _write_whole(tensor: DTensor, func: Function, args: Any, kwargs: Mapping[str, Any]) -> None:
    """Have `func` write to the gathered tensor, and keep this rank's rows of that."""
    with torch.no_grad():
        whole = _whole(tensor)
        classes.call_with(lambda t: whole if t is tensor else _whole(t), func, args, kwargs)
        dim = torch_parallel.sharded_dim(tensor)
        rows = whole.movedim(dim, 0)[torch_parallel.own_rows(tensor)]
        local_rows(tensor).copy_(rows.movedim(0, dim))
