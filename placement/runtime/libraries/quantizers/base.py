"""What the package needs to know about a library's quantised weights."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

Read = Callable[[str], torch.Tensor | None]
"""Reads a tensor of the same layer from a checkpoint, by its key within the layer."""

Pairs = list[tuple[torch.Tensor, torch.Tensor | None]]
"""Each live tensor of a weight, with the value that a checkpoint gives for it, if it gives one."""


_PIECES_ON_A_DEVICE = 32
_SMALLEST_PIECE = 1 << 16


def in_pieces(
    value: torch.Tensor, quantize: Callable[[torch.Tensor], Sequence[torch.Tensor]]
) -> list[torch.Tensor]:
    """Quantise a few rows at a time, where each row's result depends on that row alone.

    A quantiser's temporaries are several times the size of what it is given. On the host, large
    ones would also leave holes in the heap. On a device, each piece costs launches.
    """
    count = value.numel() // _SMALLEST_PIECE
    if not value.is_cpu:
        count = min(count, _PIECES_ON_A_DEVICE)
    if count < 2:
        return list(quantize(value))
    wholes: list[torch.Tensor] = []
    done = 0
    for piece in value.chunk(count):
        for index, part in enumerate(quantize(piece)):
            per_row = len(part) // len(piece)
            if not done:
                wholes.append(part.new_empty(per_row * len(value), *part.shape[1:]))
            wholes[index].narrow(0, per_row * done, len(part)).copy_(part)
        done += len(piece)
    return wholes


class Quantizer(abc.ABC):
    """One library's way of storing weights. It holds no state, and imports its library late."""

    methods: ClassVar[tuple[str, ...]] = ()
    """The values of `workload.quantize` that `quantize` carries out."""

    library: ClassVar[str] = ""
    """What those need to import, which is also the name of our extra that installs it."""

    bypasses_saved_tensor_hooks: ClassVar[bool] = False
    """Whether backward reads the weight without autograd having saved it. See `backward_node`."""

    saves_by_exact_class: ClassVar[bool] = False
    """Whether a layer's `state_dict` fails on marked tensors, so that they must be present."""

    @abc.abstractmethod
    def owns(self, weight: torch.Tensor) -> bool:
        """Whether this is one of the library's weights."""

    @abc.abstractmethod
    def method_of(self, weight: Any) -> str:
        """The value of `workload.quantize` whose layers allocate as this weight's does."""

    @abc.abstractmethod
    def reproduce(
        self, layer: Any, key: str, weight: Any, value: torch.Tensor | None, read: Read
    ) -> Pairs:
        """Compute a weight's tensors again, from a plain checkpoint or a quantised one.

        `value` is what the checkpoint holds under the weight's own `key`.
        """

    def quantize(self, layer: nn.Linear, method: str) -> nn.Module:
        """Quantise a linear layer where it lies. Return the layer to use in its place."""
        raise NotImplementedError(f"{type(self).__name__} does not quantise to {method}")

    def dequantize(self, layer: Any) -> torch.Tensor:
        """The plain values of the weight of a layer that `quantize` gave."""
        raise NotImplementedError

    def tell_peft(self, model: Any, method: str) -> None:
        """Make PEFT give a model that we quantised the wrappers that suit its layers."""
        raise NotImplementedError

    def convert_lora(self, wrapper: Any, method: str) -> None:
        """Turn a LoRA's wrapper into the one that it would be if it had been injected now."""
        raise NotImplementedError

    def is_packed(self, weight: Any) -> bool:
        """Whether the weight is in a form that can neither learn nor be cast."""
        return True

    def is_packed_for_cpu(self, weight: Any) -> bool:
        """Whether its bytes are in an order that only the CPU's kernel understands."""
        return False

    def shape_of(self, weight: Any) -> tuple[int, ...]:
        """The shape that the weight stands for."""
        return tuple(weight.shape)

    def is_state(self, value: object) -> bool:
        """Whether this is a plain object in which the library keeps a weight's tensors."""
        return False

    def finish(self, weight: Any) -> None:
        """Do what the library leaves to the first `.to()`, since the mover never calls that."""
        return

    def backward_node(self, layer: Any, output: torch.Tensor) -> Any:
        """The autograd node behind a layer's output that will read the layer's weight."""
        return None
