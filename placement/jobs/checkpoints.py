"""The checkpoints that a job names. A header tells what one holds, or else its name has to."""

from __future__ import annotations

import functools
import os
from collections import Counter
from pathlib import Path

import attrs

from placement.checkpoints import packings
from placement.checkpoints.contents import Contents
from placement.checkpoints.headers import StoredTensor
from placement.checkpoints.weight_names import is_checkpoint
from placement.errors import PlanError
from placement.jobs.models import file_name
from placement.models import model_files
from placement.models.families import find_family
from placement.models.table import Table


@attrs.frozen
class Storage:
    """How a checkpoint stores most of one component's values."""

    dtype: str
    has_scales: bool = False

    @property
    def is_fp8(self) -> bool:
        return packings.is_fp8(self.dtype)


@attrs.frozen(eq=False)
class Checkpoint:
    """What a setting names as weights. That may also be a folder, a hub id or nothing."""

    path: Path | None = None
    """Set if it is a file on this machine."""
    held: Contents | None = None
    """Set if that has a header which could be read."""
    fault: str = ""
    """Why it could not be, unless it is a pickle."""

    @property
    def name(self) -> str:
        return self.path.name if self.path else ""

    @functools.cached_property
    def families(self) -> list[str]:
        """The shipped families whose denoiser it holds. They all have the same shapes."""
        return model_files.families_in(self.held) if self.held else []

    @property
    def is_gguf(self) -> bool:
        return bool(self.held and self.path and self.path.suffix.lower() == ".gguf")

    def storage(self, table: Table | None) -> Storage | None:
        """That of this component, if the header shows it."""
        return _storage(self.held, table) if self.held and table else None


def is_named_fp8(name: str) -> bool:
    return "fp8" in file_name(name).lower()


def locate(name: str, job_file: Path | None) -> Path | None:
    """From the current folder, as a trainer does, or else beside the job.

    A link is kept, since those in the hub's cache lead to files with no ending.
    """
    path = Path(os.path.expanduser(name.replace("\\", "/")))
    places = [path, job_file.parent / path] if job_file else [path]
    found = next(filter(os.path.isfile, places), None)
    return found.absolute() if found and is_checkpoint(name) else None


def read(path: Path | None) -> Checkpoint:
    if path is None:
        return Checkpoint()
    status = path.stat()
    return _read(path, (status.st_ino, status.st_size, status.st_mtime_ns))


def given(model: str) -> Checkpoint:
    """One that the user gives as the model, which has to tell what it is."""
    found = read(locate(model, None))
    if found.families:
        return found
    if found.fault:
        raise PlanError(f"{found.fault}.")
    if found.path is None:
        raise PlanError(f"{model}: there is no such file.")
    cause = "holds the denoiser of no shipped architecture"
    if found.held is None:
        cause = "is a pickle, which has no header to tell its model by"
    raise PlanError(
        f"{model}: {cause}. In its place, name one that `placement models` lists, or a diffusers "
        "folder."
    )


def components_in(checkpoint: Checkpoint, model: str) -> list[str]:
    """Those of the model that a denoiser's checkpoint holds. One of two experts is the first."""
    family = find_family(model)
    if not (family and checkpoint.held and family.name in checkpoint.families):
        return ["unet", "transformer"]
    held = model_files.components_in(family, checkpoint.held)
    return [name for name in held if name != "transformer_2"]


@functools.lru_cache(maxsize=16)
def _read(path: Path, version: tuple[int, ...]) -> Checkpoint:
    """`fit` reads a job hundreds of times. A file that changes gets another `version`."""
    try:
        return Checkpoint(path, model_files.contents_of(path))
    except PlanError as error:
        return Checkpoint(path, fault=str(error).removesuffix("."))


@functools.lru_cache(maxsize=64)
def _storage(held: Contents, table: Table) -> Storage | None:
    part = held.part_like(model_files.signature(table))
    values: Counter[str] = Counter()
    for tensor in part:
        values[tensor.dtype] += tensor.numel
    if not values:
        return None
    return Storage(values.most_common(1)[0][0], any(map(_has_scale, part)))


def _has_scale(tensor: StoredTensor) -> bool:
    """The bytes of a scale are counted with those of its weight."""
    return packings.is_fp8(tensor.dtype) and tensor.nbytes > tensor.numel
