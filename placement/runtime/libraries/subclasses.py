"""Wrapper subclasses, such as torchao's and optimum-quanto's quantised weights.

A wrapper has a shape and a device but no memory: its payload is the tensors in its attributes.
Those are moved like any others, and the wrapper is then told its new device. Unlike
`swap_tensors`, this works while weak references or an autograd graph exist.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from placement.runtime.libraries import torch_parallel


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def fields(wrapper: torch.Tensor) -> dict[str, Any]:
    """Its attributes. A DTensor has its rows in a slot."""
    if torch_parallel.is_dtensor(wrapper):
        return {torch_parallel.LOCAL: torch_parallel.local_rows(wrapper)}
    return vars(wrapper)


def payload(wrapper: torch.Tensor, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The plain tensors inside a wrapper, by their dotted names."""
    for name, inner in fields(wrapper).items():
        if isinstance(inner, torch.Tensor) and is_wrapper(inner):
            yield from payload(inner, f"{prefix}{name}.")
        elif isinstance(inner, torch.Tensor):
            yield prefix + name, inner
