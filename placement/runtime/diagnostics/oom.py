"""The note on an out-of-memory error: who holds the device, and what would free most of it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from placement.plan.streaming import BUFFERS
from placement.runtime.diagnostics import records
from placement.runtime.libraries import huggingface
from placement.runtime.memory import devices
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.blocks import find_blocks
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.offload.activations import ActivationOffload
from placement.runtime.offload.streamer import Streamer
from placement.units import MIB, format_size

OUT_OF_MEMORY = "Out of memory"
"""How the note on an error begins."""

_FRAGMENTED_FROM = 256 * MIB
_KINDS = {"gradient": "gradients", "optimizer": "optimizer", "quantization": "quantisation state"}


class _Advice(NamedTuple):
    """A change to the run, and the most bytes that it could free."""

    frees: int
    text: str


def memory_note(
    inventory: Inventory, device: torch.device, phase: str, error: BaseException | None = None
) -> str:
    """With no `error`, it describes the device as it is now."""
    found = records.allocations(inventory, device)
    sizes: dict[str, Counter[str]] = {}
    for component, ref, nbytes in found:
        sizes.setdefault(component.name, Counter())[_KINDS.get(ref.kind, "weights")] += nbytes
    lines = [_heading(device, phase, error)]
    for name, kinds in sorted(sizes.items(), key=lambda item: -item[1].total()):
        parts = ", ".join(f"{kind} {format_size(size)}" for kind, size in kinds.most_common())
        lines.append(f"  {name}: {parts}")
    rest = records.unaccounted(inventory, device)
    if device != CPU:
        lines.append(f"  not accounted for (activations, batches, caches): {format_size(rest)}")
    if device.type == "cuda" and (gaps := devices.fragmented(device)) >= _FRAGMENTED_FROM:
        lines.append(
            f"  free, but in gaps between tensors: {format_size(gaps)}. On Linux, "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True avoids most of that"
        )
    if found:
        lines.append("Largest tensors:")
    for component, ref, nbytes in sorted(found, key=lambda allocation: -allocation.nbytes)[:10]:
        dtype = str(ref.tensor.dtype).removeprefix("torch.")
        name = f"{component.name}.{component.path(ref)}"
        lines.append(f"  {name} {list(ref.tensor.shape)} {dtype} {format_size(nbytes)}")
    if found or error:
        totals = {name: kinds.total() for name, kinds in sizes.items()}
        lines.append(f"To free most: {_best_advice(inventory, totals, rest, phase)}")
    return "\n".join(lines)


def _heading(device: torch.device, phase: str, error: BaseException | None) -> str:
    where = f"on {device} in phase {phase!r}"
    if error is None:
        return f"Memory {where}:"
    if request := re.search(r"Tried to allocate ([\d.]+ ?\w+)", str(error)):
        return f"{OUT_OF_MEMORY} {where}, asking for {request[1]}:"
    return f"{OUT_OF_MEMORY} {where}:"


def _best_advice(inventory: Inventory, totals: Mapping[str, int], rest: int, phase: str) -> str:
    options = [*_on_weights(inventory, totals, phase), *_on_activations(inventory, rest, phase)]
    best = max(options, key=lambda advice: advice.frees, default=None)
    if best is None or best.frees <= 0:
        return "lower the batch size or the resolution."
    return f"{best.text} (up to {format_size(best.frees)})."


def _on_weights(inventory: Inventory, totals: Mapping[str, int], phase: str) -> Iterator[_Advice]:
    components = inventory.components
    training = any(root.training for component in components.values() for root in component.roots)
    for name, size in totals.items():
        component, role = components.get(name), inventory.roles.of(name)
        where = f"phases.{phase}.{name}"
        if component is None:
            yield _Advice(size, f"set {where}.device to cpu")
        elif training and role in ("vae", "text_encoder") and not component.roots[0].training:
            flag = "cached_latents" if role == "vae" else "unload_text_encoder"
            yield _Advice(size, f"cache what {name} computes, and set flags.{flag}")
        elif role != "vae" and not Streamer.among(component.hook_sets):
            yield from _on_streaming(component, size, where)
    sizes = [size for name, size in totals.items() if name in components]
    if not training and len(sizes) > 1:
        text = f"set each component's device to on_demand in phases.{phase}"
        yield _Advice(sum(sizes) - max(sizes), text)


def _on_streaming(component: ComponentInventory, size: int, where: str) -> Iterator[_Advice]:
    """Streaming the frozen weights comes first, so that it wins where nothing else learns."""
    frozen, with_learners = [], []
    for block in find_blocks(component.roots):
        weights = [p for p in block.parameters() if not p.is_cpu]
        weights = [p for p in weights if id(p) not in component.adapters]
        frozen.append(sum(p.nbytes for p in weights if not p.requires_grad))
        with_learners.append(sum(p.nbytes * (1 if p.grad is None else 2) for p in weights))
    text = f"set {where}.stream_blocks to {len(frozen)}"
    for by_block, advice in ((frozen, text), (with_learners, f"{text}, with stream_trainable")):
        yield _Advice(min(size, sum(by_block)) - BUFFERS * max(by_block, default=0), advice)


def _on_activations(inventory: Inventory, rest: int, phase: str) -> Iterator[_Advice]:
    for name, component in inventory.components.items():
        if not component.roots[0].training or inventory.roles.of(name) == "text_encoder":
            continue
        if huggingface.is_checkpointed(component.modules) is False:
            yield _Advice(rest, f"turn on gradient checkpointing in {name}")
        elif not ActivationOffload.among(component.hook_sets):
            yield _Advice(rest // 2, f"set phases.{phase}.{name}.offload_activations to true")
