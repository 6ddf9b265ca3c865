"""How much RAM this process may have. This needs no torch."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from placement.units import GIB, MIB

ROOT = Path("/")
_LAST_RESERVE = 256 * MIB

# In version 2, a process past `memory.high` is throttled until it all but stops. Version 1 gives
# the limit of the ancestors that a container cannot see in `memory.stat`.
_LIMITS = {
    "memory.max": r"^(\d+)$",
    "memory.high": r"^(\d+)$",
    "memory.limit_in_bytes": r"^(\d+)$",
    "memory.stat": r"^hierarchical_memory_limit (\d+)$",
}


def pinnable(total: int) -> int:
    """Windows refuses to pin more than about half of RAM, and DataLoaders need some of that."""
    is_wsl = "microsoft" in platform.release().lower()
    if platform.system() == "Windows" or is_wsl:
        return total * 2 // 5
    return max(0, total - max(total // 8, 2 * GIB))


def total_ram() -> int:
    """The machine's RAM, or the limit that Docker, Kubernetes or SLURM sets if that is less."""
    total = int(psutil.virtual_memory().total)
    for folder in _cgroup_folders():
        for name, pattern in _LIMITS.items():
            if limit := re.search(pattern, _read(folder / name), re.MULTILINE):
                total = min(total, int(limit[1]))
    return total


def has_room_for(nbytes: int) -> bool:
    """Whether this process can take that much more, without the system having to kill it."""
    used = psutil.Process().memory_info()
    own = used.rss - getattr(used, "shared", 0)  # Linux can drop the pages of mapped files.
    free = min(psutil.virtual_memory().available, total_ram() - own) - _LAST_RESERVE
    return bool(nbytes <= free or nbytes <= free + psutil.swap_memory().free)


def _cgroup_folders() -> Iterator[Path]:
    """The process's own memory cgroup, and each visible one above it."""
    own = {}
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            own["cgroup"] = PurePosixPath(path)
    for line in _read(ROOT / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if kind not in own or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        # A container's mount may start at its own cgroup, and not at the top of the hierarchy.
        top, mount_point = map(_unescaped, mount.split()[3:5])
        if own[kind].is_relative_to(top) and ".." not in own[kind].parts:
            below = own[kind].relative_to(top)
            for level in (below, *below.parents):
                yield ROOT / mount_point.lstrip("/") / level


def _unescaped(field: str) -> str:
    """mountinfo spells a space or a backslash in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:  # It is not Linux, or this cgroup has no such file.
        return ""
