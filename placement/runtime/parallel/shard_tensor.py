"""The class of a sharded weight, and of what a script computes from one.

A script that was written for one card goes wrong on a plain DTensor, and mostly in silence.
`.item()` of a norm is the rank's own part. `x.data = y` and `x[0] = y` change nothing. `torch.save`
stores the rank's own rows. This subclass does those as on one card, or refuses them by name.

A result that is still cut across the ranks has this class too. Any other is a plain tensor, with
two exceptions: the norms that clipping adds up in one collective, and a view that had to be
gathered, which must not be written to.

Importing this file imports DTensor, which a run on one card never needs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor, Replicate

from placement.errors import StateError
from placement.runtime.away import classes
from placement.runtime.away.classes import Function, tensors_among
from placement.runtime.libraries import torch_parallel, torch_private
from placement.runtime.libraries.torch_parallel import local_rows
from placement.runtime.libraries.torch_private import as_stored
from placement.runtime.parallel.ranks import joined

ReplaceRows = Callable[[torch.Tensor, torch.Tensor], None]

_READS = frozenset(
    """item tolist numpy __array__ __bool__ __int__ __index__ __float__ __complex__ is_nonzero
    allclose equal __contains__""".split()
)
_STEPS_OF_CLIPPING = frozenset({"linalg_vector_norm", "_foreach_norm", "to", "stack"})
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
                if (gradient := args[0].grad) is not None:
                    adopt(gradient)
            return gradient
        if any(hasattr(each, "is_absent") for each in types):
            return NotImplemented  # Its class reads it, and then calls again.
        with as_stored():
            if classes.needs_no_values(func):
                return func(*args, **kwargs or {})
            return _call(func, types, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        with as_stored():
            return repr(_whole(self)) if _is_due(self) else super().__repr__()  # type: ignore[no-untyped-call]

    def __format__(self, spec: str) -> str:
        with as_stored():
            return format(repr(self) if self.ndim else _whole(self), spec)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise StateError(f"only this rank's rows of a sharded weight would be saved. {_TO_SAVE}")

    def storage(self) -> NoReturn:
        """safetensors asks for this."""
        raise StateError(f"no rank has the whole of a sharded weight to save. {_TO_SAVE}")


torch_parallel.allow_foreach(ShardTensor)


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
    if any(tensor.placements[0].is_replicate() for tensor in written):
        raise StateError(
            "these rows of a sharded weight were gathered from the ranks, so a write to them would "
            "be lost. Assign to the weight itself, as in `weight.data[:3] = 0`."
        )
    if name == "data=":
        return _assign(*args)
    if name == "_foreach_copy_":  # DTensor has no rule for it, and diffusers' EMA calls it.
        with torch_private.as_scripts_see():
            return [target.copy_(source) for target, source in zip(*args[:2], strict=True)]
    only_fills = len(shards) == 1 and kwargs.get("out") is shards[0]
    if written and (name == "__setitem__" or only_fills):
        _write_whole(written[0], func, args, kwargs)
        return kwargs.get("out")
    is_due = name not in _STEPS_OF_CLIPPING and all(map(_is_due, shards))
    if name in _READS or (not written and (targets or is_due)):
        args, kwargs = classes.call_with(_whole, lambda *a, **k: (a, k), args, kwargs)
    if marked := [each for each in types if classes.is_marked_class(each)]:
        result = marked[0].__torch_function__(func, marked, args, kwargs)  # type: ignore[attr-defined]
    else:
        result = func(*args, **kwargs)
    given = set(map(id, inputs))
    return classes.replaced(lambda t: t if id(t) in given else _result(name, t, shards), result)


def _result(name: str, tensor: torch.Tensor, sources: Sequence[DTensor]) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if name == "new_empty" and tensor.shape == sources[0].shape:
        return tensor  # `async_save` puts its copy of the rows into this, and saves it.
    is_alias = name in classes.ALIASING or torch_private.is_view(tensor)
    can_wait = _is_due(tensor) and name in _STEPS_OF_CLIPPING
    if not (is_alias or can_wait or tensor.placements[0].is_shard()):
        return _whole(tensor)
    if is_alias and _memory_of(tensor) not in map(_memory_of, sources):
        tensor = tensor.redistribute(placements=[Replicate()])
    adopt(tensor)
    return tensor


def _memory_of(tensor: DTensor) -> int:
    return torch_private.storage_id(local_rows(tensor).untyped_storage())


def _is_due(tensor: DTensor) -> bool:
    """Whether the ranks have yet to reduce their parts of it."""
    return tensor.placements[0].is_partial()


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if not tensor.placements[0].is_replicate():
        try:
            joined().meet("compute with a sharded weight")
        except StateError as error:
            raise StateError(
                "a norm, a sum or the like of a sharded weight needs every rank. Compute it on all "
                f"of them, and log it on one. Here, {error}"
            ) from None
    whole = tensor.full_tensor()
    if whole.requires_grad:
        whole.register_hook(_refuse_backward)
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
