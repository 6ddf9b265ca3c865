"""Writing a file so that a failure costs neither the old one nor an input."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from placement.errors import PlanError


def to_yaml(data: Mapping[str, Any]) -> str:
    return yaml.safe_dump(
        dict(data), sort_keys=False, allow_unicode=True, default_flow_style=None, width=100
    )


def write_file(path: Path, content: str | bytes) -> None:
    """Replace the file that `path` leads to, once the new one is whole. A stream is written to.

    Raises:
        OSError: It could not be written. The old file is as it was.
    """
    if isinstance(content, str):
        content = content.replace("\n", os.linesep).encode()
    try:
        if is_stream(path):
            # Standard output that is opened again has its own position, and would be overwritten.
            descriptor = _standard_stream(path)
            target = path if descriptor is None else os.dup(descriptor)
            with open(target, "wb") as stream:
                stream.write(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except OSError as error:  # It names the temporary file, or none.
        raise OSError(error.errno, error.strerror, str(path)) from None


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, which has no contents to keep."""
    if not os.path.exists(path) or path.is_dir():
        return False
    is_descriptor = os.path.realpath(path.parent) == os.path.realpath("/dev/fd")
    return is_descriptor or not path.is_file() or _standard_stream(path) is not None


def refuse_input(path: Path, inputs: Iterable[Path]) -> None:
    """Raise if `path` is one of these files, under any name."""
    if not os.path.isfile(path):
        return
    for source in inputs:
        if os.path.exists(source) and path.samefile(source):
            raise PlanError(
                f"{path}: not replaced, since the plan was read from it. Write to another file."
            )


def _standard_stream(path: Path) -> int | None:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):  # It is closed.
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _replace(path: Path, content: bytes) -> None:
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not os.access(path, os.W_OK):  # A rename asks only the folder's permission.
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    temporary = path.parent / f".placement-{uuid.uuid4().hex}.tmp"
    try:
        with temporary.open("xb") as file:
            if old:
                with contextlib.suppress(OSError):  # Not every file system has modes.
                    shutil.copymode(path, temporary)
                with contextlib.suppress(OSError, AttributeError):  # It needs root, and POSIX.
                    os.chown(temporary, old.st_uid, old.st_gid)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
