"""The header of a GGUF file. The `gguf` package gives the types and the sizes of their blocks.

Its own reader maps the file, trusts every count, and takes seconds over an encoder's vocabulary.
"""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from placement.checkpoints import headers
from placement.checkpoints.headers import LARGEST_HEADER, MOST_TENSORS, Header, StoredTensor
from placement.errors import StateError, quote

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
"""The `struct` code of each type of number in the metadata."""
_STRING, _ARRAY = 8, 9
_MOST_STRINGS = 2_000_000
"""The largest vocabularies have under a million, with their merges."""
_TRUE_SHAPE = "comfy.gguf.orig_shape."
"""ComfyUI reshapes a tensor whose rows are no whole blocks, and notes its shape under this."""


def read_gguf_header(path: Path, stream: BinaryIO) -> Header:
    """The tensors of the file at `path`, which `stream` has just opened. None of them is read.

    Raises:
        StateError: The header does not describe the file, or the `gguf` package is missing.
    """
    try:
        import gguf
    except ImportError:
        raise StateError(
            f"{path}: reading GGUF needs the gguf package. Install it with: "
            "pip install 'diffusion-placement[gguf]'"
        ) from None
    try:
        return _read(_Cursor(stream), gguf)
    except (TypeError, ValueError) as error:
        raise headers.damaged(path, error) from None


class _Cursor:
    """Reads the fields of a header in turn, and never past the file's end or our limits."""

    def __init__(self, stream: BinaryIO) -> None:
        self.size = os.fstat(stream.fileno()).st_size
        self.position = 0
        self._stream = stream
        self._strings = 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position <= min(self.size, LARGEST_HEADER):
            data = self._stream.read(count)
            if len(data) == count:
                return data
        raise ValueError("it has no whole header")

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def text(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def value(self, kind: int) -> Any:
        """One value of the metadata. A long array is skipped, since it is a tokenizer's."""
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self._numbers(kind, 1)[0]
        kind, count = self.integer(4), self.integer(8)
        if kind != _STRING:
            return self._numbers(kind, count)
        self._strings += count
        if self._strings > _MOST_STRINGS:
            raise ValueError(f"its header has more than {_MOST_STRINGS:,} strings")
        for _ in range(count):
            self.take(self.integer(8))
        return []

    def _numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        data = self.take(count * struct.calcsize(_NUMBERS[kind]))
        return list(struct.unpack(f"<{count}{_NUMBERS[kind]}", data)) if count < 64 else []


def _read(cursor: _Cursor, gguf: Any) -> Header:
    if cursor.take(4) != b"GGUF" or cursor.integer(4) not in (2, 3):
        raise ValueError("it is not little-endian GGUF of version 2 or 3")
    tensor_count, field_count = cursor.integer(8), cursor.integer(8)
    if max(tensor_count, field_count) > MOST_TENSORS:
        raise ValueError(f"it lists more than {MOST_TENSORS:,} tensors or fields")
    fields = {}
    for _ in range(field_count):
        name = cursor.text()
        fields[name] = cursor.value(cursor.integer(4))
    if fields.get("split.count", 1) > 1:
        raise ValueError("it is one part of a split file, which llama-gguf-split --merge joins")
    listed = [_read_tensor(cursor, fields, gguf) for _ in range(tensor_count)]

    alignment = fields.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1:
        raise ValueError("its alignment is no size")
    base = cursor.position + -cursor.position % alignment
    tensors, end = {}, 0
    for key, tensor in sorted(listed, key=lambda pair: (pair[1].start, pair[1].nbytes)):
        if key in tensors or tensor.start < end:
            raise ValueError(f"{quote(key)} is not where its header says")
        tensors[key] = tensor._replace(start=base + tensor.start)
        end = tensor.start + tensor.nbytes
    if tensors and base + end > cursor.size:
        raise ValueError(f"it has {cursor.size} bytes, and should have {base + end}")
    return Header(tensors, str(fields.get("general.architecture", "")))


def _read_tensor(cursor: _Cursor, fields: dict[str, Any], gguf: Any) -> tuple[str, StoredTensor]:
    """Its `start` counts from the end of the header."""
    key, dimensions = cursor.text(), cursor.integer(4)
    if dimensions > 8:
        raise ValueError("a tensor has no valid shape")
    shape = [cursor.integer(8) for _ in range(dimensions)][::-1]
    kind, start = gguf.GGMLQuantizationType(cursor.integer(4)), cursor.integer(8)
    count = headers.count_elements(shape)
    shape = fields.get(_TRUE_SHAPE + key, shape)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if headers.count_elements(shape) != count or count % block:
        raise ValueError(f"{quote(key)} has no valid shape")
    dtype = headers.torch_name(kind.name) or kind.name
    return key, StoredTensor(dtype, tuple(shape), start, count // block * block_bytes)
