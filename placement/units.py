"""Sizes in bytes, as people type and read them."""

from __future__ import annotations

import re

from placement.errors import PlanError, quote

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))
DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}
DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

_UNITS = {"b": 1} | {
    letter + suffix: size
    for letter, size in zip("kmgt", (KIB, MIB, GIB, TIB), strict=True)
    for suffix in ("", "b", "ib")
}


def power_of_two(size: int) -> int:
    """What a pinned allocation of this size really takes."""
    return 1 << (max(size, 1) - 1).bit_length()


def parse_size(text: str, what: str) -> int:
    """Read `24GiB` or `24 GB`. Both are binary, as cards and RAM are sold."""
    match = re.fullmatch(r"\s*([-+]?\d{1,20}(?:\.\d*)?|\.\d+)\s*([a-zA-Z]*)\s*", text)
    if not match:
        raise PlanError(f"{what}: {quote(text)} is not a size. Write it as 24GiB or 7.5 GB.")
    number, unit = float(match[1]), match[2].lower()
    if unit not in _UNITS:
        cause = f"unknown unit {quote(match[2])}" if unit else f"{quote(text)} has no unit"
        raise PlanError(f"{what}: {cause}. Use one of: B, KiB, MiB, GiB, TiB, MB, GB, TB.")
    size = int(number * _UNITS[unit])
    if not 0 < size <= 1024 * TIB:
        raise PlanError(f"{what}: {quote(text)} is out of range. Give 1 B to 1024 TiB.")
    return size


def format_size(size: int | None) -> str:
    if size is None:
        return "?"
    for name, unit in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= unit:
            return f"{size / unit:.{2 if unit == GIB else 1}f} {name}"
    return f"{size} B"
