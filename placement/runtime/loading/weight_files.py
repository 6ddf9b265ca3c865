"""Reading one tensor at a time from the checkpoint that a loader names."""

from __future__ import annotations

import json
import mmap
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors import SafetensorError, safe_open

from placement.errors import PlacementError, StateError, first_line
from placement.policy.formats.files import read_json
from placement.runtime.libraries import subclasses

Loader = str | os.PathLike[str] | Callable[[], Mapping[str, torch.Tensor]]

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{"BOOL": "bool", "C64": "complex64"},
}
_STEMS = ("diffusion_pytorch_model", "model", "pytorch_model")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


@attrs.frozen
class Entry:
    """One tensor of a checkpoint, not yet read. `source` names its file, for errors."""

    source: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]
    """The result may be mapped from the file, so it must be copied before it is kept."""


@attrs.frozen
class StoredWeights:
    """An opened checkpoint, whose tensors are read one at a time."""

    label: str
    entries: Mapping[str, Entry]
    stamp: object
    """Equal for as long as the files are untouched. A callable has none."""
    held: frozenset[int] = frozenset()
    """The ids of the tensors in a callable's state dict, which a module may hold as well."""


def open_weights(loader: Loader, variant: str | None = None) -> StoredWeights:
    if callable(loader):
        label = f"the loader {getattr(loader, '__name__', type(loader).__name__)}()"
        state = _state_dict(loader(), label)
        inner = [tensor for value in state.values() for _, tensor in subclasses.payload(value)]
        held = frozenset(map(id, [*state.values(), *inner]))
        return StoredWeights(label, _entries(state, label), None, held)
    path = Path(loader)
    main = find_weights(path, variant) if path.is_dir() else path
    files = _shards(main) if main.suffix == ".json" else [main]
    entries: dict[str, Entry] = {}
    stamp = []
    for file in files:
        try:
            status = file.stat()
            stamp.append((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            entries |= _safetensors(file) if file.suffix == ".safetensors" else _pickled(file)
        except OSError as error:
            raise StateError(f"{file}: cannot be read: {error.strerror or error}.") from None
    return StoredWeights(str(main), entries, stamp)


def weight_names(variant: str | None) -> list[str]:
    """The names under which diffusers and transformers save a component, the preferred first."""
    tag = f".{variant}" if variant else ""
    return [
        name
        for suffix in _SUFFIXES[:2]
        for stem in _STEMS
        for name in (
            f"{stem}{tag}{suffix}",
            f"{stem}{suffix}.index{tag}.json",
            f"{stem}{tag}{suffix}.index.json",
            f"{stem}{suffix}{tag}.index.json",
        )
    ]


def preferred_weights(present: list[str], variant: str | None) -> str | None:
    """Among a component's files, the variant asked for, else the plain or the only one."""
    variants = variants_in(present)
    tags = (variant, None, *(variants if len(variants) == 1 else ()))
    return next((name for tag in tags for name in weight_names(tag) if name in present), None)


def find_weights(folder: Path, variant: str | None = None) -> Path:
    present = sorted(file.name for file in folder.iterdir())
    if name := preferred_weights(present, variant):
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


def _safetensors(file: Path) -> dict[str, Entry]:
    # The library checks the file. For torch it would map all of it writably, which the system
    # refuses for a file larger than RAM, and which stays resident until the last tensor is in. So
    # it is opened for NumPy, and reading maps one tensor at a time.
    with file.open("rb") as stream:
        try:
            with safe_open(file, "numpy"):
                pass
        except SafetensorError as error:
            raise StateError(f"{file}: is truncated or damaged ({first_line(error)}).") from None
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    return {key: _mapped(file, 8 + length, info) for key, info in header.items()}


def _mapped(file: Path, base: int, info: Mapping[str, Any]) -> Entry:
    start, end = (base + offset for offset in info["data_offsets"])
    if info["dtype"] not in _DTYPES:
        raise StateError(f"{file}: holds tensors of type {info['dtype']}, which cannot be read.")
    shape, dtype = tuple(info["shape"]), getattr(torch, _DTYPES[info["dtype"]])

    def read() -> torch.Tensor:
        if start == end:
            return torch.empty(shape, dtype=dtype, device="cpu")
        skip = start % mmap.ALLOCATIONGRANULARITY
        with file.open("rb") as stream:
            pages = mmap.mmap(
                stream.fileno(), end - start + skip, offset=start - skip, access=mmap.ACCESS_COPY
            )
        return torch.frombuffer(memoryview(pages)[skip:], dtype=dtype).view(shape)

    return Entry(str(file), shape, dtype, read)


def _pickled(file: Path) -> dict[str, Entry]:
    try:
        data = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:
        raise StateError(
            f"{file}: is damaged, or holds more than weights ({first_line(error)})."
        ) from None
    return _entries(_state_dict(data, str(file)), str(file))


def _state_dict(data: object, label: str) -> dict[str, torch.Tensor]:
    if not isinstance(data, Mapping):
        raise StateError(f"{label}: gave a {type(data).__name__}, not a state dict.")
    data = data.get("state_dict", data)
    return {key: value for key, value in data.items() if isinstance(value, torch.Tensor)}


def _entries(state: Mapping[str, torch.Tensor], label: str) -> dict[str, Entry]:
    return {key: Entry(label, tuple(t.shape), t.dtype, t.detach) for key, t in state.items()}
