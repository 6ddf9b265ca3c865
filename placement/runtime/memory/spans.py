"""Spans: the runs of bytes that move as one, so that aliases, strides and ties survive."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs
import torch

from placement.runtime.away.classes import unmark
from placement.runtime.libraries import subclasses, torch_private


@contextlib.contextmanager
def plain_mode() -> Iterator[None]:
    """For handling tensors as they are stored, whatever mode the script is in.

    Tensors made under `inference_mode` would break the next training step.
    """
    with torch_private.plain_tensors(), torch.no_grad():
        yield


class Layout(NamedTuple):
    """How a tensor lies over a run of bytes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    """In bytes from the start of the run."""
    conjugate: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, start: int = 0) -> Layout:
        offset = int(tensor.storage_offset()) * tensor.itemsize - start
        return cls(tensor.dtype, tensor.shape, tensor.stride(), offset, tensor.is_conj())

    def over(self, buffer: torch.Tensor, start: int = 0) -> torch.Tensor:
        """A tensor with this layout in `buffer`, sharing nothing with it but the storage."""
        offset = (int(buffer.storage_offset()) + start + self.offset) // self.dtype.itemsize
        tensor = torch.empty(0, dtype=self.dtype, device=buffer.device)
        tensor.set_(buffer.untyped_storage(), offset, self.shape, self.stride)
        return tensor.conj().detach() if self.conjugate else tensor


@attrs.define(eq=False)
class Span:
    """Tensors whose bytes overlap. It holds no storage itself, so moving them frees theirs."""

    members: list[tuple[torch.Tensor, Layout]]
    nbytes: int

    @property
    def first(self) -> torch.Tensor:
        return self.members[0][0]

    @property
    def start(self) -> int:
        """Where in its storage the span now begins."""
        tensor, layout = self.members[0]
        return int(tensor.storage_offset()) * tensor.itemsize - layout.offset

    def bytes(self) -> torch.Tensor:
        start = self.start if self.nbytes else 0
        return raw_bytes(self.first.untyped_storage(), start, self.nbytes)

    def views(self, buffer: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(tensor, layout.over(buffer)) for tensor, layout in self.members]


def raw_bytes(storage: torch.UntypedStorage, start: int = 0, size: int = -1) -> torch.Tensor:
    size = storage.nbytes() - start if size < 0 else size
    tensor = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return tensor.set_(storage, start, (size,), (1,))


def has_bytes(tensor: torch.Tensor) -> bool:
    """False for wrappers, whose payload is listed apart, and for sparse tensors."""
    return tensor.layout is torch.strided and not subclasses.is_wrapper(tensor)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.itemsize
    if tensor.is_contiguous() or not tensor.numel():
        return start, start + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def group(tensors: Iterable[torch.Tensor]) -> list[Span]:
    """Group tensors by overlap, in the order of their first appearance."""
    by_storage: dict[int, list[tuple[int, int, int, torch.Tensor]]] = {}
    for order, tensor in enumerate({id(tensor): tensor for tensor in tensors}.values()):
        key = torch_private.storage_id(tensor.untyped_storage()) if tensor.numel() else id(tensor)
        by_storage.setdefault(key, []).append((*_extent(tensor), order, tensor))
    spans = []
    for entries in by_storage.values():
        runs: list[list[tuple[int, int, int, torch.Tensor]]] = []
        reach = 0
        for entry in sorted(entries):
            if not runs or entry[0] >= reach:
                runs.append([])
            runs[-1].append(entry)
            reach = max(reach, entry[1])
        spans += [(min(entry[2] for entry in run), _span(run)) for run in runs]
    return [span for _, span in sorted(spans, key=lambda pair: pair[0])]


def _span(run: list[tuple[int, int, int, torch.Tensor]]) -> Span:
    tensors = [entry[3] for entry in sorted(run, key=lambda entry: entry[2])]
    start = run[0][0] - run[0][0] % max(tensor.itemsize for tensor in tensors)
    members = [(tensor, Layout.of(tensor, start)) for tensor in tensors]
    return Span(members, max(entry[1] for entry in run) - start)


def relabel(tensor: torch.Tensor, place: torch.device) -> None:
    """Move a tensor that has no bytes of its own: a wrapper, or a sparse tensor."""
    if subclasses.is_wrapper(tensor):
        torch_private.set_wrapper_device(tensor, place)
    else:
        tensor.data = tensor.data.to(place)


def cast(tensor: torch.Tensor, dtype: torch.dtype, layout: torch.memory_format) -> None:
    """Cast a weight and its gradient where they lie. Every object stays the same."""
    new = tensor.detach().to(dtype, memory_format=layout)
    if subclasses.is_wrapper(tensor):
        for (_, old), (_, data) in zip(*map(subclasses.payload, (tensor, new)), strict=True):
            old.data = data
        torch_private.set_wrapper_device(tensor, tensor.device, dtype)
        return
    tensor.data = new
    if tensor.grad is not None:
        tensor.grad.data = tensor.grad.to(dtype, memory_format=layout)


def rebind(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Give a tensor object new contents. Whoever refers to the object sees them."""
    unmark(tensor)
    is_leaf_view = torch_private.is_view(tensor) and tensor.is_leaf
    if is_leaf_view or torch_private.was_born_in_inference(tensor):
        # `.data =` would leave a view holding its old base, and an inference tensor unusable.
        fresh = data.detach().requires_grad_(tensor.requires_grad)
        torch_private.swap_contents(tensor, fresh)
    else:
        tensor.data = data
