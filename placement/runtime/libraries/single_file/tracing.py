"""Running one of diffusers' converters on meta tensors, to see where each weight comes from."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from placement.runtime.libraries.single_file.views import Arranged, Layout, View, add

TensorConverter = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor | None]]

_COPIES = {"clone", "contiguous", "detach"}
_JOINS = {"cat", "concat", "concatenate"}
_VIEWS = set(
    "__get__ __getitem__ __len__ chunk dim flatten narrow numel permute reshape size split squeeze "
    "t transpose unbind unflatten unsqueeze view".split()
)
_FLUX_WIDTH = 3072


class NotAViewError(Exception):
    """A converter computed new values. The message names the operation."""


class _Tracer(TorchFunctionMode):
    """Lets a converter slice and join tensors, and remembers what each storage stands for."""

    def __init__(self) -> None:
        super().__init__()
        self._keys: dict[torch.UntypedStorage, str | None] = {}
        self._joins: dict[torch.UntypedStorage, list[torch.Tensor]] = {}

    def stored(self, key: str | None, shape: tuple[int, ...]) -> torch.Tensor:
        """A stand-in for a tensor of the file, or with no key for one that the file lacks."""
        tensor = torch.empty(shape, dtype=torch.float32, device="meta")
        self._keys[tensor.untyped_storage()] = key
        return tensor

    def views(self, tensor: torch.Tensor) -> list[View] | None:
        """`None` if it is made of a tensor that the file lacks."""
        storage = tensor.untyped_storage()
        if storage in self._keys:
            key, offset = self._keys[storage], int(tensor.storage_offset())
            if key is None:
                return None
            return [View(key, offset, tuple(tensor.shape), tensor.stride())]
        if storage not in self._joins:
            raise NotAViewError("a copy in another order")
        if not tensor.is_contiguous() or tensor.nbytes != storage.nbytes():
            raise NotAViewError("a slice of joined tensors")
        views = []
        for piece in self._joins[storage]:
            of_piece = self.views(piece)
            if of_piece is None:
                return None
            views += of_piece
        return views

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _COPIES:
            return args[0]
        if name in _JOINS:
            return self._join(*args, **kwargs)
        if name == "split":
            return _split(*args, **kwargs)
        if name in _VIEWS or name == "untyped_storage" or func is torch.empty:
            return func(*args, **kwargs)
        raise NotAViewError(name)

    def _join(self, tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
        first = tensors[0]
        if len(tensors) == 1:
            return first
        if dim % first.ndim or any(tensor.shape[1:] != first.shape[1:] for tensor in tensors):
            raise NotAViewError(f"cat along dimension {dim}")
        shape = (sum(len(tensor) for tensor in tensors), *first.shape[1:])
        joined = torch.empty(shape, dtype=torch.float32, device="meta")
        self._joins[joined.untyped_storage()] = list(tensors)
        return joined


def _split(tensor: torch.Tensor, sizes: Any, dim: int = 0) -> Any:
    """FLUX's and Chroma's converters take the width for granted, so their sizes are proportions."""
    if not isinstance(sizes, int) and all(size % _FLUX_WIDTH == 0 for size in sizes):
        sizes = [size * tensor.shape[dim] // sum(sizes) for size in sizes]
    return tensor.split(sizes, dim)


class _Checkpoint(dict[str, torch.Tensor]):
    """Stands in for the keys that a file lacks, so that the rest of it is still converted.

    A converter counts blocks by the highest number in a key, so there is a limit to that.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], absent: torch.Tensor) -> None:
        super().__init__(tensors)
        self._absent, self._allowance = absent, len(tensors)

    def __missing__(self, key: str) -> torch.Tensor:
        self._allowance -= 1
        if self._allowance < 0:
            raise KeyError(key)
        return self._absent

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *default) if key in self or default else self[key]


def traced(convert: TensorConverter, layout: Layout) -> Layout:
    """What a converter makes of whole tensors, and under its own name each that it overlooks."""
    result, taken = _run(convert, layout)
    used: collections.Counter[str] = collections.Counter()
    for weight in result.values():
        for view in weight.views:
            used[view.key] += math.prod(view.shape)
    unused: Layout = {}
    for name, weight in layout.items():
        key = weight.views[0].key
        if key not in used or used[key] < math.prod(weight.shape):
            unused[name] = weight
    discarded = {name: weight for name, weight in unused.items() if name in taken}
    is_on_purpose = bool(discarded) and _gives_nothing(convert, discarded)
    for name, weight in unused.items():
        if not (is_on_purpose and name in discarded):
            add(result, name, weight)
    return result


def _gives_nothing(convert: TensorConverter, layout: Layout) -> bool:
    """Tells the tensors that a converter drops from those that it overwrote with others."""
    try:
        return not _run(convert, layout)[0]
    except Exception:
        return False


def _run(convert: TensorConverter, layout: Layout) -> tuple[Layout, set[str]]:
    """The converter's result, and the names that it took out of the checkpoint."""
    tracer = _Tracer()
    tensors = {name: tracer.stored(w.views[0].key, w.shape) for name, w in layout.items()}
    checkpoint = _Checkpoint(tensors, absent=tracer.stored(None, (0,)))
    with tracer:
        converted = convert(checkpoint)
    result: Layout = {}
    for name, tensor in converted.items():
        if tensor is not None and (views := tracer.views(tensor)):
            result[name] = Arranged(tuple(tensor.shape), tuple(views))
    return result, layout.keys() - checkpoint.keys()
