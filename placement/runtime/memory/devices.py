"""Turning device names into devices, and reading their counters."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from placement.errors import StateError
from placement.policy import parameters
from placement.policy.state import RELEASED

CPU = torch.device("cpu")
# The place of a released tensor. No live tensor is ever put on the meta device.
RELEASED_DEVICE = torch.device("meta")


def resolve(name: str) -> torch.device:
    """The device with its index filled in, as tensors on it report it."""
    present = torch.accelerator.current_accelerator(check_available=True)
    if name == "cpu" or (name == "auto" and present is None):
        return CPU
    if name == "auto" and present:
        name = present.type
    kind, _, index = name.partition(":")
    count = torch.accelerator.device_count() if present else 0
    if present is None or kind != present.type or int(index or 0) >= count:
        found = f"{count} of type {present.type!r}" if present else "no accelerator"
        raise StateError(f"there is no device {name!r}: this process has {found}. Use 'auto'.")
    return torch.device(kind, int(index) if index else torch.accelerator.current_device_index())


def is_accelerator(place: torch.device) -> bool:
    return place not in (CPU, RELEASED_DEVICE)


def most_demanding(places: Iterable[torch.device], name: str) -> torch.device:
    """The one place for a tensor of the component `name` that is wanted in all of these."""
    found = parameters.most_demanding(places, CPU, RELEASED_DEVICE)
    if len(found) > 1:
        both = " and ".join(sorted(map(str, found)))
        raise StateError(
            f"{name!r} shares a tensor with another component, which cannot be on both {both}. "
            "Put the two on one device."
        )
    return found.pop()


def name_of(device: torch.device) -> str:
    """A place as a plan would write it."""
    return RELEASED if device == RELEASED_DEVICE else str(device)


def trim_cache(device: torch.device) -> None:
    """Empty the allocator's cache if it holds a whole free segment. The call is slow."""
    stats = torch.accelerator.memory_stats(device)
    reserved, active, split = (
        stats.get(f"{counter}_bytes.all.current", 0)
        for counter in ("reserved", "active", "inactive_split")
    )
    if reserved > active + split:
        torch.accelerator.empty_cache()


def counters(device: torch.device) -> dict[str, object]:
    if device == CPU:
        return dict.fromkeys(("allocated", "reserved", "peak", "free_total"))
    return {
        "allocated": torch.accelerator.memory_allocated(device),
        "reserved": torch.accelerator.memory_reserved(device),
        "peak": torch.accelerator.max_memory_allocated(device),
        "free_total": list(torch.accelerator.get_memory_info(device)),
    }


def is_out_of_memory(error: BaseException | None) -> bool:
    # MPS raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "out of memory" in str(error)
    )
