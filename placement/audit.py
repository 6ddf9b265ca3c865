"""Reading a memory log record by record, and naming its leaks. This needs no torch."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from placement.errors import PlanError
from placement.units import MIB

# Batches, latents and kernel workspaces come to tens of MiB, and are no leak.
UNACCOUNTED_FROM = 256 * MIB
LOG_VERSION = 1
MAX_LINE = 1 * MIB
_LISTED_SKIPS = 20
_TRIES_PER_LINE = 64

Record = dict[str, Any]


def audit(path: Path) -> dict[str, Any]:
    """Return the log's table, its findings, and the lines that were not records."""
    rows: list[Record] = []
    findings: list[Record] = []
    skipped: Record = {"count": 0, "lines": []}
    ongoing: dict[tuple[object, ...], Record] = {}
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(_lines(file), 1):
                records, damaged = _parse(line, f"{path}:{number}")
                for record in records:
                    rows.append(_row(record, number))
                    _follow(record, rows[-1], ongoing, findings)
                if damaged or (not records and line.strip(" |-:\t\r\n")):
                    skipped["count"] += 1
                    if len(skipped["lines"]) < _LISTED_SKIPS:
                        cause = "cut off or damaged" if damaged else "not a record"
                        skipped["lines"].append({"line": number, "cause": cause})
    except OSError as error:
        raise PlanError(f"{path}: cannot be read: {error.strerror}.") from None
    if not rows:
        raise PlanError(
            f"{path}: holds no memory record. Expected UTF-8 lines of JSON, as "
            "Placer(..., log=PATH) writes them, with no record spread over several lines."
        )
    leaked: Counter[str] = Counter()
    for finding in findings:
        if finding["kind"] == "leak":
            leaked[finding["began"]] += finding["bytes"]
    return {"records": rows, "findings": findings, "leaked": dict(leaked), "skipped": skipped}


def _lines(file: TextIO) -> Iterator[str]:
    """Each line, cut at the limit."""
    while line := file.readline(MAX_LINE):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(MAX_LINE)


def _whole_numbers(record: Record) -> Record:
    """Sizes that went through another tool may be quoted, or have a decimal point."""
    for key, value in record.items():
        if key != "label" and isinstance(value, str | float) and _WHOLE.fullmatch(str(value)):
            record[key] = int(str(value).partition(".")[0])
    return record


_WHOLE = re.compile(r"[0-9]{1,18}(\.0)?")
_DECODER = json.JSONDecoder(object_hook=_whole_numbers)


def _parse(line: str, where: str) -> tuple[list[Record], bool]:
    """The records in a line, whatever is around them, and whether part of it was damaged."""
    records, failures, start = [], 0, 0
    while (start := line.find('{"', start)) >= 0 and failures < _TRIES_PER_LINE:
        try:
            found, start = _DECODER.raw_decode(line, start)
            if "label" in found and "allocated" in found:
                records.append(_checked(found, where))
        except PlanError:
            raise
        except (ValueError, AttributeError, RecursionError):
            failures, start = failures + 1, start + 1
    return records, failures > 0


def _checked(record: Record, where: str) -> Record:
    if isinstance(version := record.get("version"), int) and version > LOG_VERSION:
        raise PlanError(
            f"{where}: version {version} is newer than this release, which reads {LOG_VERSION}. "
            "Upgrade diffusion-placement."
        )
    keys = ("allocated", "requested", "reserved", "peak", "accounted", "pid")
    numbers = [record[key] for key in keys if record.get(key) is not None]
    for sections in record["components"].values() if record.get("components") is not None else ():
        numbers += [entry[-1] for entry in _entries(sections)]
    if not all(isinstance(number, int) and 0 <= number < 1 << 63 for number in numbers):
        raise ValueError("a size is not a whole number")
    return record


def _entries(sections: Mapping[str, Any]) -> Iterator[tuple[str, str, str, str, int]]:
    """Section, tensor name, device, dtype and bytes."""
    for section, sizes in sections.items():
        for key, size in sizes.items() if isinstance(sizes, dict) else ():
            *name, device, dtype = key.split("/")
            yield section, "/".join(name), device, dtype, size


def _on_device(sections: Mapping[str, Any]) -> int:
    entries = [entry for entry in _entries(sections) if entry[2] not in ("cpu", "meta")]
    int8 = sum(e[-1] for e in entries if e[0] == "parameters" and e[3] == "torch.int8")
    # `CB` is the int8 weight under another name, for as long as the two are in one place.
    aliased = sum(e[-1] for e in entries if e[1] in ("CB", "weight.CB"))
    return sum(entry[-1] for entry in entries) - min(int8, aliased)


def _row(record: Record, number: int) -> Record:
    components = record.get("components")
    held = {name: _on_device(sections) for name, sections in (components or {}).items()}
    accounted = record.get("accounted") or sum(held.values())
    known = record["allocated"] is not None and components is not None
    # `allocated` includes the remainders of blocks that the allocator did not split.
    used = record.get("requested") or record["allocated"]
    return {
        "line": number,
        "label": str(record["label"]),
        **{key: record.get(key) for key in ("pid", "allocated", "reserved", "peak")},
        "components": held,
        "unaccounted": max(0, used - accounted) if known else None,
    }


def _strays(sections: Mapping[str, Any]) -> dict[str, int]:
    """What a component keeps on a device that none of its parameters is on."""
    entries = list(_entries(sections))
    homes = {device for section, _, device, _, _ in entries if section == "parameters"}
    # Quantisation state belongs with the quantised weights, wherever a LoRA may be.
    packed = {e[2] for e in entries if e[0] == "parameters" and e[3].endswith("int8")} or homes
    strays: dict[str, int] = {}
    if (homes or sections.get("released")) and not sections.get("external"):
        for section, name, device, _, size in entries:
            allowed = packed if section == "bnb_state" else homes
            if size and device not in (*allowed, "cpu", "meta"):
                key = f"{name or section} on {device}"
                strays[key] = strays.get(key, 0) + size
    return strays


def _follow(
    record: Record, row: Record, ongoing: dict[tuple[object, ...], Record], findings: list[Record]
) -> None:
    """A leak is one finding, from the record where it began to the one where it was gone."""
    if record.get("components") is None:
        return
    seen = {name: _strays(sections) for name, sections in record["components"].items()}
    if (row["unaccounted"] or 0) >= UNACCOUNTED_FROM:
        seen[None] = {"": row["unaccounted"]}
    for key in [key for key in ongoing if key[0] == row["pid"] and not seen.get(key[1])]:
        ongoing.pop(key)["ended"] = row["label"]
    for name, strays in seen.items():
        if strays and (row["pid"], name) not in ongoing:
            ongoing[row["pid"], name] = {
                "kind": "leak" if name is not None else "unaccounted",
                "component": name,
                "began": row["label"],
                "line": row["line"],
                "ended": None,
                "bytes": 0,
            }
            findings.append(ongoing[row["pid"], name])
        if strays and sum(strays.values()) > (finding := ongoing[row["pid"], name])["bytes"]:
            finding["bytes"] = sum(strays.values())
            finding["tensors"] = strays if name is not None else {}
