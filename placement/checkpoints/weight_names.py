"""Which files hold a component's weights, and which of them have a header that we can read."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from placement.checkpoints.gguf_header import read_gguf_header
from placement.checkpoints.headers import Header, read_safetensors_header
from placement.errors import PlacementError, StateError
from placement.formats.files import read_json

_HEADER_READERS = {
    ".safetensors": read_safetensors_header,
    ".sft": read_safetensors_header,
    ".gguf": read_gguf_header,
}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def is_checkpoint(path: str) -> bool:
    """Whether this names a file of weights, and not a folder or a hub id, by its ending."""
    has_ending = path.lower().endswith((*_HEADER_READERS, *_PICKLES))
    return has_ending and not os.path.isdir(os.path.expanduser(path))


def header_reader(path: Path) -> Callable[[Path, BinaryIO], Header] | None:
    """`None` for a pickle, which only torch can read."""
    return _HEADER_READERS.get(path.suffix.lower())


def open_file(path: Path) -> BinaryIO:
    """A pipe would keep us waiting for ever."""
    if path.exists() and not path.is_file():
        raise StateError(f"{path}: is not a file.")
    return path.open("rb")


def unreadable(path: Path, error: OSError) -> StateError:
    return StateError(f"{path}: cannot be read: {error.strerror or error}.")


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
    others = [name for name in present if is_checkpoint(name)]
    if len(others) == 1 and "-of-" not in others[0]:
        return folder / others[0]
    cause = f"several checkpoints ({', '.join(others[:4])})" if others else "no weights"
    raise StateError(f"{folder}: holds {cause}. Name the file, or its index, as the loader.")


def variants_in(names: list[str]) -> list[str]:
    tags = {part for name in names for part in name.split(".")[1:-1] if "-of-" not in part}
    tags -= {"index", "safetensors", "bin"}
    return sorted(tag for tag in tags if not set(weight_names(tag)).isdisjoint(names))


def shards_of(index: Path) -> list[Path]:
    """The files of a checkpoint: those that an index names, or else the file itself."""
    if index.suffix.lower() != ".json":
        return [index]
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
