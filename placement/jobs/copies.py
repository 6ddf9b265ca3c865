"""Writing a copy of a job with the advice applied."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

import attrs

from placement.errors import PlanError
from placement.formats import files, output
from placement.formats.shells import dialects
from placement.jobs import checkpoints, known
from placement.jobs.caching import CachingFlag
from placement.jobs.forms.job_file import JobFile
from placement.jobs.forms.script import ScriptForm
from placement.jobs.job import find_path
from placement.jobs.settings import Edits

_SAME_FORMAT = {".yml": ".yaml", ".cmd": ".bat", ".bash": ".sh", "": ".txt"}
_OWN_FOLDER = r"(?i)%~dp0|\$PSScriptRoot|\bdirname\b|BASH_SOURCE"


def check_name(job: JobFile, target: Path) -> None:
    """A file's ending tells its format, to the trainer and to us."""
    endings = [path.suffix.lower() for path in (job.path, target)]
    own, given = (_SAME_FORMAT.get(ending, ending) for ending in endings)
    is_pasted = own == ".txt" and given not in files.SUFFIXES
    if own != given and not (is_pasted or output.is_stream(target)):
        raise PlanError(
            f"{target}: the copy has the format of {job.path.name}, so end its name in "
            f"{job.path.suffix or '.txt'}."
        )


def write(
    job: JobFile, edits: Edits, target: Path, caching_flags: Sequence[CachingFlag] = ()
) -> list[str]:
    """Write the copy, once it is seen to read as the advice did. Return what to say of it.

    Raises:
        PlanError: The edits cannot be made in this file.
        OSError: A file could not be written.
    """
    is_stream = output.is_stream(target)
    moved, lost = ({}, []) if is_stream else _from_elsewhere(job, edits, target)
    form = job.form
    if isinstance(form, ScriptForm):
        form = attrs.evolve(form, caching_flags=caching_flags)
    copies = form.copies(job.settings, {**moved, **edits}, target)
    content = copies.pop(target)
    for path, other in copies.items():
        if is_stream or (os.path.lexists(path) and files.read_bytes(path) != other):
            raise PlanError(
                f"{target}: the advice also changes the file of --config_file, whose copy cannot "
                f"be {path}. Give --output another name."
            )
    new = [path for path in (*copies, target) if not os.path.lexists(path)]
    try:
        for path, other in copies.items():
            output.write_file(path, other)
        _check(job, edits, content)
        output.write_file(target, content)
    except BaseException:
        for path in new:
            with contextlib.suppress(OSError):
                path.unlink()
        raise
    if target in new and os.access(job.path, os.X_OK):
        with contextlib.suppress(OSError):  # Not every file system has modes.
            shutil.copymode(job.path, target)
    return [
        f"Wrote {target}, a copy of the job that fits.",
        *(f"It takes its --config_file from {path}, which is new too." for path in copies),
        *(f"As it is in another folder, its {key} is now {path}." for key, path in moved.items()),
        *lost,
    ]


def _from_elsewhere(job: JobFile, edits: Edits, target: Path) -> tuple[dict[str, str], list[str]]:
    """Full paths for the relative ones that lead nowhere from the copy, and what else is lost."""
    if target.parent.resolve() == job.path.parent.resolve():
        return {}, []
    named, moved = dict(job.named_files), {}
    if isinstance(job.form, ScriptForm) and job.form.config:
        named["config_file"] = job.form.config[0]
    for key, path in named.items():
        name = job.settings.text(key, path.name)
        found = _found_from(target, name)
        if key in edits or (found and found.samefile(path)):
            continue
        # A full path may be right on the computer that trains, so that one stays.
        if not (name.startswith(("/", "~")) or PureWindowsPath(name).drive):
            moved[key] = str(path.resolve())
    for key, checkpoint in job.checkpoints.items():
        if checkpoint.path is None or key in edits:
            continue
        if checkpoints.locate(job.settings.peek(key), target) != checkpoint.path:
            moved[key] = str(checkpoint.path)
    return moved, list(_lost(job, target, moved))


def _found_from(target: Path, name: str) -> Path | None:
    """What only the current folder leads to would be lost when the copy is read from another."""
    found = find_path(name, target.absolute())
    return found if found and found.is_absolute() else None


def _lost(job: JobFile, target: Path, moved: dict[str, str]) -> Iterator[str]:
    if isinstance(job.form, ScriptForm) and re.search(_OWN_FOLDER, job.form.script.text):
        yield "The script finds files from its own folder, so run the copy from beside it."
    kept = {job.path.resolve(), *map(Path, moved.values())}
    for key, path in job.named_files.items():
        if _found_from(target, job.settings.text(key, path.name)):
            kept.add(path.resolve())
    for path in dict.fromkeys(job.inputs):
        if path not in kept and not (target.parent / path.name).exists():
            yield f"To ask about the copy, put a copy of {path} beside it too."


def _check(job: JobFile, edits: Edits, content: bytes) -> None:
    """Read the copy as if it were in the job's place."""
    advised = job.again(edits)
    try:
        data, origins = dialects.parse_source(job.path, content)
        copy = known.read_job(
            job.path, data, origins, job.given_model, lambda model: job.facts, job.processes_given
        )
    except PlanError:
        copy = None
    if not (copy and known.is_same_run(copy, advised)):
        how = "builds its command" if dialects.is_script(job.path, content) else "is laid out"
        raise PlanError(
            f"{job.path}: no copy was written, as the way that this file {how} hides where the "
            "changes go. Make them yourself."
        )
