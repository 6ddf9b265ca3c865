"""Turning device names into devices, and reading their counters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeGuard

import torch

from placement.errors import StateError
from placement.plan import parameters
from placement.plan.state import Place

CPU = torch.device("cpu")

Location = torch.device | Literal[Place.RELEASED]
"""Where a tensor's values are: on a device, or only in its checkpoint."""


def by_name(name: str) -> torch.device:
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


def is_accelerator(place: Location) -> TypeGuard[torch.device]:
    return place not in (CPU, Place.RELEASED)


def most_demanding(places: Iterable[Location], name: str) -> Location:
    """The one place for a tensor of the component `name` that is wanted in all of these."""
    found = parameters.most_demanding(places, CPU, Place.RELEASED)
    if len(found) > 1:
        both = " and ".join(sorted(map(str, found)))
        raise StateError(
            f"{name!r} shares a tensor with another component, which cannot be on both {both}. "
            "Put the two on one device."
        )
    return found.pop()


def _allocator(device: torch.device) -> Any:
    """Where the memory calls are. In torch 2.8, only each device's own module has them."""
    if hasattr(torch.accelerator, "memory_stats"):
        return torch.accelerator
    return torch.get_device_module(device)


def _stats(device: torch.device) -> Mapping[str, int]:
    """Empty for a backend that keeps none, as MPS before torch 2.13."""
    try:
        stats: Mapping[str, int] = _allocator(device).memory_stats(device)
    except (AttributeError, RuntimeError):
        return {}
    return stats


def requested(device: torch.device) -> int:
    """The bytes of live tensors, without the remainders that the allocator adds to their blocks."""
    stats = _stats(device)
    return stats.get("requested_bytes.all.current") or stats.get("allocated_bytes.all.current", 0)


def fragmented(device: torch.device) -> int:
    """The free bytes that lie between tensors, and that the allocator cannot give back."""
    return _stats(device).get("inactive_split_bytes.all.current", 0)


def trim_cache(device: torch.device) -> None:
    """Empty the allocator's cache if it holds a whole free segment. The call is slow."""
    stats = _stats(device)
    reserved, active, split = (
        stats.get(f"{counter}_bytes.all.current", 0)
        for counter in ("reserved", "active", "inactive_split")
    )
    if reserved > active + split:
        _allocator(device).empty_cache()


def counters(device: torch.device) -> dict[str, object]:
    if device == CPU:
        return dict.fromkeys(("allocated", "reserved", "peak", "free_total"))
    stats = _stats(device)
    return {
        "allocated": stats.get("allocated_bytes.all.current", 0),
        "reserved": stats.get("reserved_bytes.all.current", 0),
        "peak": stats.get("allocated_bytes.all.peak", 0),
        "free_total": _free_and_total(device),
    }


def total(device: torch.device) -> int | None:
    """All of its memory, whatever is in use."""
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory())
    known = _free_and_total(device)
    return None if known is None else known[1]


def product_name(device: torch.device) -> str | None:
    """What the driver calls a CUDA card."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def _free_and_total(device: torch.device) -> list[int] | None:
    """Some Intel GPUs cannot say. Before torch 2.10, the call is in the device's own module."""
    try:
        if hasattr(torch.accelerator, "get_memory_info"):
            return list(torch.accelerator.get_memory_info(device))
        return list(torch.get_device_module(device).mem_get_info(device))
    except (AttributeError, RuntimeError):
        return None


def is_out_of_memory(error: BaseException | None) -> bool:
    # MPS raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "out of memory" in str(error)
    )
