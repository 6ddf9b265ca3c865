"""Recording when each storage of a run on the meta device is born and when it dies."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import attrs
import torch

from placement.estimate.tracing.kernels import is_channels_last
from placement.estimate.tracing.work import WorkCounter
from placement.runtime.libraries import torch_private
from placement.runtime.memory.spans import Layout

_aten = torch.ops.aten
_TAKE_HOST_TENSORS = {_aten.index, _aten.index_put, _aten.index_put_, _aten.copy_}


@attrs.define(eq=False)
class Lifetime:
    """One storage, and the ticks of the recorder's clock between which it takes memory."""

    shape: tuple[int, ...]
    itemsize: int
    born: float
    died: float = math.inf

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@attrs.define(eq=False)
class Saved:
    """A storage that autograd saved. Resident, it lives on; offloaded, it leaves and returns."""

    original: Lifetime
    released: float = math.inf
    """When autograd let go of it."""
    returned: Lifetime | None = None
    """The copy that backward read."""


@attrs.define(eq=False)
class _Handle:
    """What autograd holds in place of a saved storage, so that we see both of them die."""

    saved: Saved
    buffer: torch.Tensor | None = None


class _Result(NamedTuple):
    """What an operator returned, in enough detail to make its like again."""

    is_tuple: bool
    layouts: list[Layout | None]

    def make(self) -> Any:
        tensors = [
            layout
            and torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
            for layout in self.layouts
        ]
        return tuple(tensors) if self.is_tuple else tensors[0]


class Recorder(torch_private.TorchDispatchMode):
    """Sees every operator while it is entered, and gives each new storage a `Lifetime`.

    The weights were there before, and get none. `lifetimes` describes a run whose saved tensors
    leave the device at once; `saved` has what is needed to work out the run that keeps them.
    """

    def __init__(
        self, weights: Iterable[torch.Tensor], tick: Callable[[], int] | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lifetimes: list[Lifetime] = []
        self.saved: list[Saved] = []
        self.work = WorkCounter()
        self.reads_values = False
        self.tick = tick or itertools.count().__next__
        self._weights = {_storage_id(tensor) for tensor in weights}
        self._alive: dict[int, Lifetime] = {}
        self._handles = weakref.WeakValueDictionary[Lifetime, _Handle]()
        self._results: dict[Any, _Result] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if func is torch_private.READ_SCALAR and args[0].is_meta:
            self.reads_values = True
            return False if args[0].dtype == torch.bool else 0
        if func is _aten.scatter_add.default and args[0].dtype != args[3].dtype:
            target, dim, index, source = args  # A GPU's autocast widens them to one dtype.
            args = (self._widened(target), dim, index, self._widened(source))
        result = self._call(func, _on_one_device(func, args), kwargs)
        self.work.count(func, args, kwargs, result)
        for output in result if isinstance(result, tuple | list) else (result,):
            if self._is_new(output):
                self._begin_lifetime(output)
        return result

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        widened = tensor.float()
        if self._is_new(widened):
            self._begin_lifetime(widened)
        return widened

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Meta kernels are slow Python, and blocks repeat the same calls, so each runs once."""
        if not torch_private.gives_new_memory(func) or any(map(_is_on_host, _tensors(args))):
            return func(*args, **kwargs)
        key = (func, _signature(args), _signature(tuple(kwargs.items())))
        if known := self._results.get(key):
            return known.make()
        result = _keep_layout(func, args, func(*args, **kwargs))
        outputs = result if isinstance(result, tuple) else (result,)
        if all(output is None or self._is_new(output) for output in outputs):
            layouts = [None if output is None else Layout.of(output) for output in outputs]
            self._results[key] = _Result(isinstance(result, tuple), layouts)
        return result

    def _is_new(self, value: object) -> bool:
        if not (isinstance(value, torch.Tensor) and value.is_meta):
            return False
        key = _storage_id(value)
        return key not in self._alive and key not in self._weights

    def _begin_lifetime(self, tensor: torch.Tensor) -> None:
        storage, key = tensor.untyped_storage(), _storage_id(tensor)
        if storage.nbytes() == tensor.nbytes:
            lifetime = Lifetime(tuple(tensor.shape), tensor.itemsize, self.tick())
        else:
            lifetime = Lifetime((storage.nbytes(),), 1, self.tick())
        self._alive[key] = lifetime
        self.lifetimes.append(lifetime)
        weakref.finalize(storage, self._end_lifetime, key)

    def _end_lifetime(self, key: int) -> None:
        self._alive.pop(key).died = self.tick()

    def pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """A saved-tensor hook that lets one trace speak for both resident and offloaded runs."""
        lifetime = self._alive.get(_storage_id(tensor))
        if lifetime is None:
            return lambda: tensor
        handle = self._handles.get(lifetime) or self._save(lifetime)
        layout = Layout.of(tensor)
        return lambda: self._unpack(handle, layout)

    def _save(self, lifetime: Lifetime) -> _Handle:
        saved = Saved(lifetime)
        self.saved.append(saved)
        self.work.count_saved()
        handle = self._handles[lifetime] = _Handle(saved)
        weakref.finalize(handle, lambda: setattr(saved, "released", self.tick()))
        return handle

    def _unpack(self, handle: _Handle, layout: Layout) -> torch.Tensor:
        if handle.buffer is None:
            original = handle.saved.original
            handle.buffer = torch.empty(original.nbytes, dtype=torch.uint8, device="meta")
            returned = handle.saved.returned = self.lifetimes.pop()
            returned.shape, returned.itemsize = original.shape, original.itemsize
        typed = handle.buffer.view(layout.dtype)
        view = typed.as_strided(layout.shape, layout.stride, layout.offset // typed.itemsize)
        return view.conj() if layout.conjugate else view


def _storage_id(tensor: torch.Tensor) -> int:
    return torch_private.storage_id(tensor.untyped_storage())


def _tensors(args: Any) -> Iterator[torch.Tensor]:
    for value in args:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _is_on_host(tensor: torch.Tensor) -> bool:
    """Its values may decide the shape of a result. Those of a scalar do not."""
    return not tensor.is_meta and tensor.dim() > 0


def _on_one_device(func: Any, args: Any) -> Any:
    """A mask that was left on the host for its values joins the meta tensors that it meets."""
    tensors = list(_tensors(args))
    if not (any(map(_is_on_host, tensors)) and any(tensor.is_meta for tensor in tensors)):
        return args
    if func.overloadpacket in _TAKE_HOST_TENSORS:
        return args
    return torch_private.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, tuple | list):
        return tuple(map(_signature, value))
    return type(value), value


def _keep_layout(func: Any, args: Any, result: Any) -> Any:
    """Real kernels keep a channels-last input's layout, and later copies depend on it."""
    if func is torch.ops.aten.convolution.default and is_channels_last(args[0]):
        return result.contiguous(memory_format=torch.channels_last)
    if func is torch.ops.aten.native_group_norm.default and is_channels_last(args[0]):
        return result[0].contiguous(memory_format=torch.channels_last), *result[1:]
    return result
