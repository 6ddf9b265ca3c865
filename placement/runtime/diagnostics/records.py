"""Who holds the memory: records for the log, and the note on an out-of-memory error."""

from __future__ import annotations

import os
import re
from collections import Counter
from typing import Any, NamedTuple

import torch

from placement.audit import LOG_VERSION
from placement.policy.roles import role_of
from placement.policy.units import format_size
from placement.runtime.libraries import huggingface
from placement.runtime.memory import devices, spans
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.blocks import find_blocks
from placement.runtime.modules.inventory import (
    ATTRIBUTE,
    BUFFER,
    GRADIENT,
    OPTIMIZER,
    QUANTISATION,
    WEIGHT,
    ComponentInventory,
    Inventory,
    TensorRef,
)
from placement.runtime.offload.streamer import Streamer
from placement.runtime.transition import target as targets

_SECTIONS = {
    WEIGHT: "parameters",
    QUANTISATION: "bnb_state",
    BUFFER: "buffers",
    ATTRIBUTE: "attributes",
    GRADIENT: "gradients",
    OPTIMIZER: "state",
}
_KINDS = {GRADIENT: "gradients", OPTIMIZER: "optimizer", QUANTISATION: "quantisation state"}


class Allocation(NamedTuple):
    component: ComponentInventory
    ref: TensorRef
    nbytes: int


def allocations(inventory: Inventory, device: torch.device) -> list[Allocation]:
    """Each run of bytes on a device once, under the first slot that holds it."""
    slots: dict[int, tuple[ComponentInventory, TensorRef]] = {}
    for component in inventory.everything():
        for ref in component.refs:
            if spans.has_bytes(ref.tensor) and ref.tensor.device == device:
                slots.setdefault(id(ref.tensor), (component, ref))
    found = spans.group(ref.tensor for _, ref in slots.values())
    return [Allocation(*slots[id(span.first)], span.nbytes) for span in found if span.nbytes]


def accounted(inventory: Inventory, device: torch.device) -> int:
    streamers = (Streamer.among(h.hook_sets) for h in inventory.components.values())
    slots = sum(s.device_bytes for s in streamers if s and s.stream.device == device)
    return slots + sum(holder.nbytes for holder in allocations(inventory, device))


def record(inventory: Inventory, device: torch.device, label: str) -> dict[str, Any]:
    return {
        "label": label,
        "pid": os.getpid(),
        **devices.counters(device),
        "components": {h.name: _sections(inventory, h) for h in inventory.everything()},
        "version": LOG_VERSION,
        "accounted": None if device == CPU else accounted(inventory, device),
    }


def _sections(inventory: Inventory, component: ComponentInventory) -> dict[str, Any]:
    sections: dict[str, Any] = {"parameters": {}, "bnb_state": {}}
    for ref in {id(ref.tensor): ref for ref in component.refs[::-1]}.values():
        tensor = ref.tensor
        if spans.has_bytes(tensor) and tensor.nbytes:
            key = f"{tensor.device}/{tensor.dtype}"
            if ref.kind in (QUANTISATION, ATTRIBUTE):
                key = f"{ref.key.removeprefix('state.')}/{key}"
            section = sections.setdefault(_SECTIONS[ref.kind], {})
            section[key] = section.get(key, 0) + tensor.nbytes
    if inventory.is_released(component):
        sections["released"] = True
    if component.manager:
        sections["external"] = True
    return sections


def memory_note(
    inventory: Inventory, device: torch.device, phase: str, error: BaseException | None = None
) -> str:
    """Say who holds the device's memory, and what change of plan would free most."""
    found = allocations(inventory, device)
    lines = [f"Memory on {device} in phase {phase!r}:"]
    if error is not None:
        request = re.search(r"Tried to allocate ([\d.]+ ?\w+)", str(error))
        lines[0] = f"Out of memory on {device} in phase {phase!r}" + (
            f", asking for {request[1]}:" if request else ":"
        )
    sizes: dict[str, Counter[str]] = {}
    for component, ref, nbytes in found:
        sizes.setdefault(component.name, Counter())[_KINDS.get(ref.kind, "weights")] += nbytes
    for name, kinds in sorted(sizes.items(), key=lambda item: -item[1].total()):
        parts = ", ".join(f"{kind} {format_size(size)}" for kind, size in kinds.most_common())
        lines.append(f"  {name}: {parts}")
    rest = 0
    if device != CPU:
        rest = max(0, torch.accelerator.memory_allocated(device) - accounted(inventory, device))
        lines.append(f"  not accounted for (activations, batches, caches): {format_size(rest)}")
    lines += ["Largest tensors:"] if found else []
    for component, ref, nbytes in sorted(found, key=lambda holder: -holder.nbytes)[:10]:
        dtype = str(ref.tensor.dtype).removeprefix("torch.")
        name = f"{component.name}.{component.path(ref)}"
        lines.append(f"  {name} {list(ref.tensor.shape)} {dtype} {format_size(nbytes)}")
    lines += [f"To free most: {_advice(inventory, sizes, rest, phase)}"] if found or error else []
    return "\n".join(lines)


def _advice(inventory: Inventory, sizes: dict[str, Counter[str]], rest: int, phase: str) -> str:
    components = inventory.components
    training = any(module.training for h in components.values() for module in h.roots)
    options = [(0, "lower the batch size or the resolution.")]

    def offer(size: int, text: str) -> None:
        options.append((size, f"{text} (up to {format_size(size)})."))

    for name, kinds in sizes.items():
        component, role, where = components.get(name), role_of(name), f"phases.{phase}.{name}"
        if component is None:
            if training and name == "optimizer":
                offer(kinds.total() * 3 // 4, "use an 8-bit optimizer")
            else:
                offer(kinds.total(), f"set {where}.device to cpu")
        elif training and role in ("vae", "text_encoder") and not component.roots[0].training:
            flag = "cached_latents" if role == "vae" else "unload_text_encoder"
            offer(kinds.total(), f"cache what {name} computes, and set flags.{flag}")
        elif not targets.current_stream(component) and role != "vae":
            blocks = find_blocks(component.roots)
            frozen = [
                sum(p.nbytes for p in b.parameters() if not p.requires_grad and not p.is_cpu)
                for b in blocks
            ]
            saved = min(kinds.total(), sum(frozen)) - 2 * max(frozen, default=0)
            offer(saved, f"set {where}.stream_blocks to {len(blocks)}")
    modules = [name for name in sizes if name in components]
    if not training and len(modules) > 1:
        totals = [sizes[name].total() for name in modules]
        offer(sum(totals) - max(totals), "use the phases cache_text, denoise and decode in turn")
    for name, component in components.items():
        if component.roots[0].training and role_of(name) != "text_encoder":
            if huggingface.is_checkpointed(component.modules) is False:
                offer(rest, f"turn on gradient checkpointing in {name}")
            elif not targets.is_offloading(component):
                offer(rest // 2, f"set phases.{phase}.{name}.offload_activations to true")
    return max(options, key=lambda option: option[0])[1]
