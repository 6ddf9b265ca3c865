"""Telling a script from a file of settings, and which shell it is for."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from placement.errors import PlanError
from placement.formats import files
from placement.formats.position import Origins
from placement.formats.shells import batch, powershell, sh
from placement.formats.shells.script import Script, decode


@attrs.frozen
class Shell:
    read: Callable[[Script], None]
    continuation: str
    """What ends a line that goes on."""
    quotation_mark: str
    """The one within which nothing is special."""
    escaped_mark: str
    """How that mark itself is written there."""
    suffixes: tuple[str, ...]


SH = Shell(sh.read, "\\", "'", "'\\''", (".sh", ".bash", ".zsh", ".env"))
BATCH = Shell(batch.read, "^", '"', '""', (".bat", ".cmd"))
POWERSHELL = Shell(powershell.read, "`", "'", "''", (".ps1",))
SHELLS = (SH, BATCH, POWERSHELL)
SUFFIXES = tuple(suffix for shell in SHELLS for suffix in shell.suffixes)

_LOOKS_LIKE_SCRIPT = (
    r"""\A\W?#!|^export \w+=|^[^#\n]*?(\.py["']?\s++[-\\^`]|accelerate\S{,5} +launch)"""
)
# A fence, or the prompt of a terminal.
_AROUND_PASTED = r"(?m)^(```.*|(\([\w.-]+\) )?((PS )?[A-Z]:\\[^>\n]*>|[\w.-]+@[\w.-]+:\S*[$#] ))"


def read_source(path: Path) -> tuple[Any, Origins]:
    """A preset or a job, as `files.read_file` gives it. The data of a script is its bytes."""
    return parse_source(path, files.read_bytes(path))


def parse_source(path: Path, content: bytes) -> tuple[Any, Origins]:
    if is_script(path, content):
        return content, {(): f"{path}:1"}
    return files.parse(path, content)


def is_script(path: Path, content: bytes) -> bool:
    if path.suffix.lower() in (*files.SUFFIXES, *SUFFIXES):
        return path.suffix.lower() in SUFFIXES
    text = decode(path, content.replace(b"\0", b""))  # UTF-16 gets its message from `follow`.
    has_key = re.search(r"(?m)^(version|extends|flags|description|model):\s", text)
    return not has_key and bool(re.search(_LOOKS_LIKE_SCRIPT, text, re.M | re.I))


def follow(path: Path, content: bytes) -> tuple[Script, Shell]:
    """The commands that a script would run, and its variables at the end."""
    text = decode(path, content)
    if not text.strip("\ufeff \t\r\n"):
        raise PlanError(f"{path} is empty: it holds no command.")
    # What was pasted with a command becomes spaces, so that all else keeps its place.
    script = Script(re.sub(_AROUND_PASTED, lambda match: " " * len(match[0]), text), str(path))
    script.is_pasted = _by_suffix(path) is None and not text.startswith("#!")
    shell = _shell_of(path, script.text)
    shell.read(script)
    script.text = text
    return script, shell


def _by_suffix(path: Path) -> Shell | None:
    suffix = path.suffix.lower() or path.name.lower()
    return next((shell for shell in SHELLS if suffix in shell.suffixes), None)


def _shell_of(path: Path, text: str) -> Shell:
    """People keep commands for one shell in files named for another. Their lines' ends tell."""
    continued = [s for s in SHELLS if re.search(rf" {re.escape(s.continuation)}\s+--", text)]
    named = _by_suffix(path)
    if named and (named in continued or not continued):
        return named
    if continued:
        return continued[0]
    if re.search(r"(?m)^\$[\w:]+ *=", text):
        return POWERSHELL
    has_windows_path = re.search(r"[\w:.]\\\w", text) and "#!" not in text[:3]
    return BATCH if has_windows_path or re.search(r"(?im)^set \S+=", text) else SH
