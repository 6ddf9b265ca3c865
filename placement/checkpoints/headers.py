"""The header of a safetensors file: each tensor's type, shape and place.

The library's `safe_open` maps the whole file to parse its header, also with `backend="pread"`.
Windows charges such a mapping to the paging file, and touching that of a file that was cut short
kills the process. So the header is parsed here.
"""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from placement.errors import StateError, first_line, quote

_DTYPES = {
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": ("float8_e4m3fn", 1), "F8_E5M2": ("float8_e5m2", 1)},
    **{"BF16": ("bfloat16", 2), "BOOL": ("bool", 1), "C64": ("complex64", 8)},
}
"""torch's name for each of the format's types, and the bytes of one element."""
LARGEST_HEADER = 100_000_000  # As safetensors has it.
MOST_TENSORS = 100_000
_MOST_DIMENSIONS = 16


class StoredTensor(NamedTuple):
    """One tensor of a file. `start` is the offset of its first byte."""

    dtype: str
    """torch's name, or else GGUF's for a quantised type, such as `Q8_0`."""
    shape: tuple[int, ...]
    start: int
    nbytes: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Header(NamedTuple):
    tensors: dict[str, StoredTensor]
    architecture: str | None = None
    """What a GGUF file says that it is, on which the names of an encoder's tensors depend."""


def torch_name(kind: str) -> str | None:
    """torch's name for a type such as `BF16`, which both formats spell alike."""
    return _DTYPES[kind][0] if kind in _DTYPES else None


def damaged(path: Path, error: Exception) -> StateError:
    return StateError(f"{path}: is truncated or damaged ({first_line(error)}).")


def read_safetensors_header(path: Path, stream: BinaryIO) -> Header:
    """The tensors of the file at `path`, which `stream` has just opened. None of them is read.

    Raises:
        StateError: The header does not describe the file, or has a type that cannot be read.
    """
    size = os.fstat(stream.fileno()).st_size
    try:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(size - 8, LARGEST_HEADER):
            raise ValueError("it has no whole header")
        header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        if len(header) > MOST_TENSORS:
            raise ValueError(f"it lists more than {MOST_TENSORS:,} tensors")
        tensors, base, end = {}, 8 + length, 0
        for key, info in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if (kind := info["dtype"]) not in _DTYPES:
                raise StateError(
                    f"{path}: holds tensors of type {quote(kind)}, which cannot be read."
                )
            dtype, itemsize = _DTYPES[kind]
            nbytes = count_elements(info["shape"]) * itemsize
            if info["data_offsets"] != [end, end + nbytes]:
                raise ValueError(f"{quote(key)} is not where its header says")
            tensors[key] = StoredTensor(dtype, tuple(info["shape"]), base + end, nbytes)
            end += nbytes
        if base + end != size:
            raise ValueError(f"it has {size} bytes, and should have {base + end}")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise damaged(path, error) from None
    return Header(tensors)


def count_elements(shape: Any) -> int:
    """The strides must fit in 64 bits, even where a size of 0 leaves no element."""
    are_sizes = isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)
    if not are_sizes or len(shape) > _MOST_DIMENSIONS or math.prod(filter(None, shape)) >= 2**63:
        raise ValueError("a tensor has no valid shape")
    return int(math.prod(shape))
