"""Who holds the memory: the records that `measure()` returns and `log=` collects."""

from __future__ import annotations

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from placement.audit import LOG_VERSION, MAX_LINE
from placement.errors import PlanError
from placement.formats.output import is_stream
from placement.runtime.memory import devices, spans
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.inventory import ComponentInventory, Inventory, TensorRef
from placement.runtime.offload import kinds

_SECTIONS = {
    "weight": "parameters",
    "quantization": "bnb_state",
    "buffer": "buffers",
    "attribute": "attributes",
    "gradient": "gradients",
    "optimizer": "state",
}


class Allocation(NamedTuple):
    """A run of bytes on a device, and the first place where a tensor over them is held."""

    component: ComponentInventory
    ref: TensorRef
    nbytes: int


def allocations(inventory: Inventory, device: torch.device) -> list[Allocation]:
    """Each run of bytes on a device, once."""
    holders: dict[int, tuple[ComponentInventory, TensorRef]] = {}
    for component in inventory.everything():
        for ref in component.refs:
            if spans.has_bytes(ref.tensor) and ref.tensor.device == device:
                holders.setdefault(id(ref.tensor), (component, ref))
    found = spans.group(ref.tensor for _, ref in holders.values())
    return [Allocation(*holders[id(span.first)], span.nbytes) for span in found if span.nbytes]


def accounted(inventory: Inventory, device: torch.device) -> int:
    """The bytes that the components hold on a device, with those of their offload hooks."""
    total = sum(allocation.nbytes for allocation in allocations(inventory, device))
    for component in inventory.components.values():
        total += sum(hooks.device_bytes(device) for hooks in kinds.running(component).values())
    return total


def unaccounted(inventory: Inventory, device: torch.device) -> int:
    if device == CPU:
        return 0
    return max(0, devices.requested(device) - accounted(inventory, device))


def record(inventory: Inventory, device: torch.device, label: str) -> dict[str, Any]:
    return {
        "label": label,
        "pid": os.getpid(),
        **devices.counters(device),
        "components": {c.name: _sections(inventory, c) for c in inventory.everything()},
        "version": LOG_VERSION,
        "accounted": None if device == CPU else accounted(inventory, device),
        "requested": None if device == CPU else devices.requested(device),
    }


def _sections(inventory: Inventory, component: ComponentInventory) -> dict[str, Any]:
    sections: dict[str, Any] = {"parameters": {}, "bnb_state": {}}
    first_refs = {id(ref.tensor): ref for ref in reversed(component.refs)}
    for ref in first_refs.values():
        tensor = ref.tensor
        if spans.has_bytes(tensor) and tensor.nbytes:
            key = f"{tensor.device}/{tensor.dtype}"
            if ref.kind in ("quantization", "attribute"):
                key = f"{ref.key.removeprefix('state.')}/{key}"
            section = sections.setdefault(_SECTIONS[ref.kind], {})
            section[key] = section.get(key, 0) + tensor.nbytes
    if inventory.is_released(component):
        sections["released"] = True
    if component.manager:
        sections["external"] = True
    return sections


def _is_log(path: Path) -> bool:
    """Whether it is empty, holds a record, or is a `.log` that a trainer's own lines may share."""
    with path.open("rb") as file:
        head = file.read(MAX_LINE)
    if path.resolve().suffix.lower() == ".log" and path.stat().st_nlink == 1 and b"\0" not in head:
        return True
    return not head or re.search(rb'\{"label": [^{\n]*"allocated": ', head) is not None


class MemoryLog:
    """A file that gets one record per line. Building it makes sure that it can be written.

    A log never costs a run its state, so a record that cannot be written later is only a warning.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        try:
            if is_stream(self._path):
                return
            if self._path.exists() and not _is_log(self._path):
                raise PlanError(
                    f"{path}: not a memory log, so records would damage it. Give log= another file."
                )
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("a").close()
        except OSError as error:
            raise PlanError(f"{path}: cannot be written: {error.strerror}.") from None

    def append(self, record: dict[str, Any]) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            message = f"{self._path}: cannot be written, and misses records: {error.strerror}."
            warnings.warn(message, stacklevel=2)
