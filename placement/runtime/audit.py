"""Reading a memory log record by record, and naming its leaks. This needs no torch."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from placement.errors import PlanError
from placement.policy.units import MIB

# Batches, latents and kernel workspaces come to tens of MiB, and are no leak.
UNACCOUNTED_FROM = 256 * MIB
LOG_VERSION = 1
MAX_LINE = 1 * MIB
_LISTED_SKIPS = 20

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
                record = _parse(line, f"{path}:{number}")
                if record is not None:
                    rows.append(_row(record, number))
                    _follow(record, rows[-1], ongoing, findings)
                elif line.strip(" |-:\t\r\n"):
                    skipped["count"] += 1
                    if len(skipped["lines"]) < _LISTED_SKIPS:
                        cause = "cut off or damaged" if '{"' in line else "not a record"
                        skipped["lines"].append({"line": number, "cause": cause})
    except OSError as error:
        raise PlanError(f"{path}: cannot be read: {error.strerror}.") from None
    if not rows:
        raise PlanError(
            f"{path}: holds no memory record. Expected UTF-8 lines of JSON, as "
            "Placer(..., log=PATH) writes them."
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


def _parse(line: str, where: str) -> Record | None:
    """The record in a line, whatever a logger or a table put around it."""
    start = line.find('{"')
    try:
        record = json.JSONDecoder().raw_decode(line, start)[0] if start >= 0 else {}
        if "label" not in record or "allocated" not in record:
            return None
        if isinstance(version := record.get("version"), int) and version > LOG_VERSION:
            raise PlanError(
                f"{where}: version {version} is newer than this release, which reads "
                f"{LOG_VERSION}. Upgrade diffusion-placement."
            )
        sizes = [record.get(key) or 0 for key in ("allocated", "reserved", "peak", "accounted")]
        for sections in (record.get("components") or {}).values():
            sizes += [entry[-1] for entry in _entries(sections)]
        whole = all(isinstance(size, int) and 0 <= size < 1 << 63 for size in sizes)
        return record if whole and isinstance(record.get("pid"), int | None) else None
    except PlanError:
        raise
    except (ValueError, AttributeError, RecursionError):
        return None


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
    return {
        "line": number,
        "label": str(record["label"]),
        **{key: record.get(key) for key in ("pid", "allocated", "reserved", "peak")},
        "components": held,
        "unaccounted": max(0, record["allocated"] - accounted) if known else None,
    }


def _strays(sections: Mapping[str, Any]) -> dict[str, int]:
    """What a component keeps on a device that none of its parameters is on."""
    entries = list(_entries(sections))
    homes = {device for section, _, device, _, _ in entries if section == "parameters"}
    strays: dict[str, int] = {}
    if (homes or sections.get("released")) and not sections.get("external"):
        for section, name, device, _, size in entries:
            if size and device not in (*homes, "cpu", "meta"):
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
