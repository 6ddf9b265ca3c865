"""Recording when each storage of a run is born and when it dies."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch

from placement.estimate.tracing.kernels import is_channels_last
from placement.estimate.tracing.symbols import Symbols, Terms
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.torch_private import TorchDispatchMode
from placement.runtime.memory.spans import Layout


@attrs.define(eq=False)
class Lifetime:
    size: Terms
    born: float
    died: float = math.inf


@attrs.define(eq=False)
class Saved:
    """A storage that autograd saved. Resident, it lives on; offloaded, it leaves and returns."""

    original: Lifetime
    released: float = math.inf
    returned: Lifetime | None = None


class _Handle:
    """What autograd holds in place of a saved storage."""

    def __init__(self, saved: Saved, nbytes: int) -> None:
        self.saved, self.nbytes = saved, nbytes
        self.buffer: torch.Tensor | None = None


class Recorder(TorchDispatchMode):
    def __init__(self, symbols: Symbols, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lives: list[Lifetime] = []
        self.saved: list[Saved] = []
        self.tick = itertools.count().__next__
        self._symbols = symbols
        self._weights = {torch_private.storage_id(tensor.untyped_storage()) for tensor in weights}
        self._alive: dict[int, tuple[Lifetime, object]] = {}
        self._handles: weakref.WeakValueDictionary[Lifetime, _Handle] = (
            weakref.WeakValueDictionary()
        )
        self._results: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **(kwargs or {}))
        if func is torch_private.READ_SCALAR and args[0].is_meta:
            return False if args[0].dtype == torch.bool else 0
        result = self._call(func, args, kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._note(tensor)
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Meta kernels are slow Python, and a model's blocks repeat the same calls."""
        if not torch_private.gives_new_memory(func):
            return func(*args, **kwargs)
        key = (func, _signature(args), _signature(tuple(kwargs.items())))
        if (known := self._results.get(key)) is not None:
            made = [spec and torch.empty_strided(*spec[:2], **spec[2]) for spec in known[1]]
            return tuple(made) if known[0] else made[0]
        result = _keep_layout(func, args, func(*args, **kwargs))
        outputs = result if isinstance(result, tuple) else (result,)
        if all(t is None or (isinstance(t, torch.Tensor) and self._is_new(t)) for t in outputs):
            specs = [
                t is not None and (t.shape, t.stride(), {"dtype": t.dtype, "device": t.device})
                for t in outputs
            ]
            self._results[key] = (isinstance(result, tuple), [spec or None for spec in specs])
        return result

    def _is_new(self, tensor: torch.Tensor) -> bool:
        key = torch_private.storage_id(tensor.untyped_storage())
        return tensor.is_meta and key not in self._alive and key not in self._weights

    def _note(self, tensor: torch.Tensor) -> None:
        if not self._is_new(tensor):
            return
        storage = tensor.untyped_storage()
        key, dense = torch_private.storage_id(storage), storage.nbytes() == tensor.nbytes
        shape = (tuple(tensor.shape), tensor.itemsize) if dense else ((storage.nbytes(),), 1)
        life = Lifetime(self._symbols.size(*shape), self.tick())

        def bury(_: object) -> None:
            life.died = self.tick()
            del self._alive[key]

        self._alive[key] = (life, weakref.ref(storage, bury))
        self.lives.append(life)

    def pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """A saved-tensor hook that lets one trace speak for both resident and offloaded runs."""
        storage = tensor.untyped_storage()
        if torch_private.storage_id(storage) not in self._alive:
            return lambda: tensor
        life = self._alive[torch_private.storage_id(storage)][0]
        handle = self._handles.get(life) or _Handle(Saved(life), storage.nbytes())
        if life not in self._handles:
            self._handles[life] = handle
            self.saved.append(saved := handle.saved)
            weakref.finalize(handle, lambda: setattr(saved, "released", self.tick()))
        layout = Layout.of(tensor)

        def unpack() -> torch.Tensor:
            if handle.buffer is None:
                handle.buffer = torch.empty(handle.nbytes, dtype=torch.uint8, device="meta")
                handle.saved.returned = self.lives.pop()
                handle.saved.returned.size = life.size
            typed = handle.buffer.view(layout.dtype)
            view = typed.as_strided(layout.shape, layout.stride, layout.offset // typed.itemsize)
            return view.conj() if layout.conjugate else view

        return unpack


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
