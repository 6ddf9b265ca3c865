"""Reading one tensor at a time from the checkpoint that a loader names.

Files are read, and never mapped. Windows charges a copy-on-write mapping to the paging file in
full, and touching the mapping of a file that was cut short kills the process.
"""

from __future__ import annotations

import functools
import math
import os
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import attrs
import numpy as np
import torch

from placement.checkpoints.headers import read_header
from placement.errors import PlacementError, StateError, first_line
from placement.formats.files import read_json
from placement.runtime.libraries import subclasses, torch_private
from placement.runtime.libraries.checkpoint_keys import Conversion, Converters
from placement.units import MIB

Loader = str | os.PathLike[str] | Callable[[], Mapping[str, torch.Tensor]]

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_PIECE = 4 * MIB


@attrs.frozen
class Entry:
    """One tensor of a checkpoint, not yet read. `source` names its file, for errors."""

    source: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]
    """The result may be a callable's own tensor, so it must be copied before it is kept."""
    pieces: Callable[[], Iterator[torch.Tensor]] | None = None
    """Reads it flattened, a few MiB at a time, if it lies in a file in that order."""


@attrs.frozen
class StoredWeights:
    """An opened checkpoint, whose tensors are read one at a time."""

    label: str
    entries: Mapping[str, Entry]
    stamp: object
    """Equal for as long as the files are untouched. A callable has none."""
    held: frozenset[int] = frozenset()
    """The ids of the tensors in a callable's state dict, which a module may hold as well."""


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


class _File(NamedTuple):
    """A file as it was when it was opened. Any write to it, or over it, gives another value."""

    path: Path
    size: int
    identity: tuple[int, ...]

    @classmethod
    def of(cls, path: Path, stream: BinaryIO) -> _File:
        status = os.fstat(stream.fileno())
        return cls(path, status.st_size, (status.st_ino, status.st_mtime_ns))

    def entry(self, start: int, like: torch.Tensor) -> Entry:
        """The tensor whose bytes begin at `start`, and that has the layout of `like`."""
        shape, dtype = tuple(like.shape), like.dtype
        read = functools.partial(self._read, start, shape, like.stride(), dtype)
        pieces = functools.partial(self._pieces, start, like.numel(), dtype)
        return Entry(str(self.path), shape, dtype, read, pieces if like.is_contiguous() else None)

    def _pieces(self, start: int, count: int, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        step = _PIECE // dtype.itemsize
        for done in range(0, count, step):
            yield self._read(start + done * dtype.itemsize, (min(step, count - done),), (1,), dtype)

    def _read(
        self, start: int, shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype, device="cpu")
        count = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        # torch aligns what it allocates, and glibc is slow to reuse the holes that this leaves.
        buffer = np.empty(count * dtype.itemsize, np.uint8)
        try:
            with self.path.open("rb") as stream:
                stream.seek(start)
                is_whole = stream.readinto(buffer.data) == len(buffer)
                is_same = _File.of(self.path, stream) == self
        except OSError as error:
            raise _unreadable(self.path, error) from None
        if not (is_whole and is_same):
            raise StateError(f"{self.path}: was cut short or changed while it was being read.")
        return torch.from_numpy(buffer).view(dtype).as_strided(shape, stride)


def _unreadable(path: Path, error: OSError) -> StateError:
    return StateError(f"{path}: cannot be read: {error.strerror or error}.")


def open_weights(
    loader: Loader, variant: str | None = None, library: str = "diffusers"
) -> StoredWeights:
    """In a folder, the checkpoint is the one that `library` would read."""
    if callable(loader):
        label = f"the loader {getattr(loader, '__name__', type(loader).__name__)}()"
        state = _state_dict(loader(), label)
        inner = [tensor for value in state.values() for _, tensor in subclasses.payload(value)]
        held = frozenset(map(id, [*state.values(), *inner]))
        return StoredWeights(label, _entries(state, label), None, held)
    main = Path(loader)
    if main.is_dir():
        main = find_weights(main, variant, library)
    entries: dict[str, Entry] = {}
    files = []
    for path in _shards(main) if main.suffix == ".json" else [main]:
        list_entries = _safetensors if path.suffix == ".safetensors" else _pickled
        try:
            with path.open("rb") as stream:
                files.append(file := _File.of(path, stream))
                entries |= list_entries(file, stream)
        except OSError as error:
            raise _unreadable(path, error) from None
    return StoredWeights(str(main), entries, files)


def converted(checkpoint: StoredWeights, converters: Converters) -> StoredWeights:
    """The checkpoint with what transformers makes of its tensors in their place."""
    stored, entries = checkpoint.entries, dict(checkpoint.entries)

    def outline(key: str) -> torch.Tensor:
        return torch.empty(stored[key].shape, dtype=stored[key].dtype, device="meta")

    def read(conversion: Conversion, name: str) -> torch.Tensor:
        return conversion.run(lambda key: stored[key].read())[name]

    for conversion in converters.conversions(stored):
        first = next(iter(conversion.sources))
        # Under the model's own name, a callable's state dict has the model's own layout.
        if checkpoint.stamp is None and first == conversion.target:
            continue
        source = stored[first].source
        try:
            outlines = conversion.run(outline)
        except Exception as error:
            raise StateError(
                f"{source}: {first!r} and its like do not make {conversion.target!r} "
                f"({first_line(error)})."
            ) from None
        for key in conversion.sources:
            del entries[key]
        for name, made in outlines.items():
            reader = functools.partial(read, conversion, name)
            entries[name] = Entry(source, tuple(made.shape), made.dtype, reader)
    return attrs.evolve(checkpoint, entries=entries)


def weight_names(variant: str | None, library: str = "diffusers") -> list[str]:
    """The names under which a component is saved: its library's first, in that one's order.

    A save may leave an earlier one behind. diffusers then reads the shards, and transformers the
    single file.
    """
    tag = f".{variant}" if variant else ""

    def names(stem: str, suffix: str, shards_first: bool = False) -> list[str]:
        single = f"{stem}{tag}{suffix}"
        indexes = [
            f"{stem}{suffix}.index{tag}.json",
            f"{stem}{suffix}{tag}.index.json",
            f"{stem}{tag}{suffix}.index.json",
        ]
        return [*indexes, single] if shards_first else [single, *indexes]

    of_diffusers = names("diffusion_pytorch_model", ".safetensors", shards_first=True)
    of_diffusers += names("diffusion_pytorch_model", ".bin")
    of_transformers = names("model", ".safetensors") + names("pytorch_model", ".bin")
    of_neither = names("pytorch_model", ".safetensors") + names("model", ".bin")
    if library == "transformers":
        return of_transformers + of_diffusers + of_neither
    return of_diffusers + of_transformers + of_neither


def preferred_weights(present: list[str], variant: str | None, library: str) -> str | None:
    """Among a component's files, the variant asked for, else the plain or the only one."""
    variants = variants_in(present)
    for tag in (variant, None, *(variants if len(variants) == 1 else ())):
        for name in weight_names(tag, library):
            if name in present:
                return name
    return None


def find_weights(folder: Path, variant: str | None, library: str) -> Path:
    present = sorted(file.name for file in folder.iterdir())
    if name := preferred_weights(present, variant, library):
        return folder / name
    others = [name for name in present if name.endswith(_SUFFIXES)]
    if len(others) == 1 and "-of-" not in others[0]:
        return folder / others[0]
    cause = f"several checkpoints ({', '.join(others[:4])})" if others else "no weights"
    raise StateError(f"{folder}: holds {cause}. Name the file, or its index, as the loader.")


def variants_in(names: list[str]) -> list[str]:
    tags = {part for name in names for part in name.split(".")[1:-1] if "-of-" not in part}
    tags -= {"index", "safetensors", "bin"}
    return sorted(tag for tag in tags if not set(weight_names(tag)).isdisjoint(names))


def _shards(index: Path) -> list[Path]:
    try:
        names = read_json(index).get("weight_map")
    except PlacementError as error:
        raise StateError(str(error)) from None
    if not isinstance(names, dict):
        raise StateError(f"{index}: has no 'weight_map', so it is not a checkpoint's index.")
    for key, name in names.items():
        if not (index.parent / str(name)).is_file():
            raise StateError(f"{index.parent / str(name)}: is missing, and should hold {key!r}.")
    return [index.parent / name for name in dict.fromkeys(names.values())]


def _safetensors(file: _File, stream: BinaryIO) -> dict[str, Entry]:
    entries = {}
    for key, stored in read_header(file.path, stream).items():
        like = torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="meta")
        entries[key] = file.entry(stored.start, like)
    return entries


def _pickled(file: _File, stream: BinaryIO) -> dict[str, Entry]:
    if entries := _pickled_in_place(file, stream):
        return entries
    label = str(file.path)
    try:
        stream.seek(0)
        data = torch.load(stream, "cpu", weights_only=True, mmap=False)
    except Exception as error:
        raise StateError(
            f"{label}: is damaged, or holds more than weights ({first_line(error)})."
        ) from None
    return _entries(_state_dict(data, label), label)


def _pickled_in_place(file: _File, stream: BinaryIO) -> dict[str, Entry] | None:
    """The entries of a `torch.save`, or `None` if its tensors are not plain bytes in the file.

    They are not in the format from before torch 1.6, in a compressed one, or if quantised.
    """
    try:
        records = _zip_records(stream)
        stream.seek(0)
        state = _state_dict(torch_private.load_without_data(stream), str(file.path))
    except Exception:  # Loading it in full either works, or says what is wrong with it.
        return None
    entries = {}
    for key, tensor in state.items():
        start = torch_private.checkpoint_offset(tensor)
        # torch works the offsets out, and is wrong about an archive that was packed again.
        if start is None or records.get(start) != tensor.untyped_storage().nbytes():
            return None
        entries[key] = file.entry(start + int(tensor.storage_offset()) * tensor.itemsize, tensor)
    return entries


def _zip_records(stream: BinaryIO) -> dict[int, int]:
    """The size of each file in an archive that can be read where it lies, by its offset."""
    records = {}
    with zipfile.ZipFile(stream) as archive:
        for record in archive.infolist():
            is_byte_order = record.filename.endswith("/byteorder")
            if is_byte_order and archive.read(record).decode() != sys.byteorder:
                raise ValueError("its bytes must be swapped")
            if record.compress_type == zipfile.ZIP_STORED:
                # A record's header has 30 bytes, and ends with the lengths of two more fields.
                stream.seek(record.header_offset + 26)
                fields = sum(struct.unpack("<HH", stream.read(4)))
                records[record.header_offset + 30 + fields] = record.file_size
    return records


def _state_dict(data: object, label: str) -> dict[str, torch.Tensor]:
    if not isinstance(data, Mapping):
        raise StateError(f"{label}: gave a {type(data).__name__}, not a state dict.")
    data = data.get("state_dict", data)
    return {key: value for key, value in data.items() if isinstance(value, torch.Tensor)}


def _entries(state: Mapping[str, torch.Tensor], label: str) -> dict[str, Entry]:
    return {key: Entry(label, tuple(t.shape), t.dtype, t.detach) for key, t in state.items()}
