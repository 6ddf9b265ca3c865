"""Findings: the ways in which a live run has parted from its plan, or will fail in silence."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch

from placement.audit import UNACCOUNTED_FROM
from placement.plan.config import PlanConfig
from placement.plan.state import Place, State
from placement.plan.stepping import state_visits, steps_in_backward
from placement.plan.streaming import saves_nothing
from placement.runtime.diagnostics import records
from placement.runtime.diagnostics.sharing import Disputes
from placement.runtime.libraries import huggingface, peft, torch_private
from placement.runtime.libraries.quantizers.registry import has_quantized_weights, is_quantized
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU, Location
from placement.runtime.memory.pinning import can_pin
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.modules.optimizers import TrackedOptimizers
from placement.runtime.offload.streamer import Streamer
from placement.runtime.transition import diff
from placement.runtime.transition.target import Target
from placement.units import format_size


@attrs.frozen
class Finding:
    """Something wrong. `kind` is drift, leak, shared, optimizer, checkpointing or workload."""

    kind: str
    component: str | None
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def drift(
    inventory: Inventory,
    target: Target,
    disputes: Disputes,
    dtypes: Mapping[Any, Mapping[str, torch.dtype]],
) -> Iterator[Finding]:
    for name, text in disputes.messages:
        yield Finding("shared", name, f"{name}: {text}")
    target = attrs.evolve(
        target,
        places={key: place for key, place in target.places.items() if key not in disputes.places},
        modes={key: mode for key, mode in target.modes.items() if key not in disputes.switches},
        learns={key: on for key, on in target.learns.items() if key not in disputes.switches},
    )
    mend = "Apply the phase again to mend it."
    for component in inventory.everything():
        name = component.name
        moved = []
        for ref in diff.misplaced(inventory, component, target):
            tensor, place = ref.tensor, target.places[id(ref.tensor)]
            if not spans.has_bytes(tensor) or place == Place.RELEASED == inventory.place(tensor):
                continue
            if place in (CPU, Place.RELEASED) and not tensor.is_cpu and ref.kind != "weight":
                yield Finding(
                    "leak",
                    name,
                    f"{name}.{component.path(ref)} holds {format_size(tensor.nbytes)} "
                    f"({tensor.nbytes} bytes) on {tensor.device}, though it should be off it.",
                )
            else:
                moved.append(ref)
        if moved:
            tensor = moved[0].tensor
            now, due = (_name(p) for p in (inventory.place(tensor), target.places[id(tensor)]))
            example = f"{component.path(moved[0])} is {now}, not {due}"
            yield Finding("drift", name, f"{name}: {len(moved)} tensors moved: {example}. {mend}")
        if modules := diff.wrong_modes(component, target):
            mode = "train" if modules[0].training else "eval"
            text = f"{len(modules)} modules are in {mode} mode, against the plan"
            yield Finding("drift", name, f"{name}: {text}. {mend}")
        if flipped := diff.wrong_trainability(component, target):
            example = f"{component.path(flipped[0])} has {flipped[0].tensor.requires_grad}"
            text = f"requires_grad changed for {len(flipped)} parameters: {example}"
            yield Finding("drift", name, f"{name}: {text}. {mend}")
        yield from _dtype_drift(component, dtypes)


def _name(place: Location) -> str:
    return "released" if place == Place.RELEASED else f"on {place}"


def _dtype_drift(
    component: ComponentInventory, dtypes: Mapping[Any, Mapping[str, torch.dtype]]
) -> Iterator[Finding]:
    recast = [
        (ref, was)
        for ref in component.parameters
        if (was := dtypes.get(ref.holder, {}).get(ref.key)) not in (None, ref.tensor.dtype)
        # bitsandbytes casts its layers' biases by itself.
        and not is_quantized(ref.slots.get("weight", ref.tensor))
    ]
    if recast:
        ref, was = recast[0]
        yield Finding(
            "drift",
            component.name,
            f"{component.name}: the dtype of {len(recast)} parameters changed: "
            f"{component.path(ref)} is {ref.tensor.dtype}, not {was}. Use autocast to sample, "
            "instead of casting the pipeline.",
        )


def unaccounted(inventory: Inventory, device: torch.device) -> Iterator[Finding]:
    rest = records.unaccounted(inventory, device)
    if rest >= UNACCOUNTED_FROM:
        text = f"{format_size(rest)} on {device} belong to no component"
        yield Finding("leak", None, f"{text}. Look for kept outputs, graphs and old models.")


def optimizers(
    inventory: Inventory, attached: TrackedOptimizers, intent: Mapping[str, State]
) -> Iterator[Finding]:
    groups = [group for optimizer in attached.optimizers for group in optimizer.param_groups]
    stepped = {id(parameter) for group in groups for parameter in group["params"]}
    averaged = {id(parameter) for followed in attached.emas.values() for parameter in followed}
    if not attached.own_optimizers() and (steps_in_backward(intent) or state_visits(intent)):
        yield Finding(
            "optimizer",
            "optimizer",
            "the plan steps the optimizer in backward or keeps its state on the host, but none is "
            "attached, so that saves nothing. Call placer.attach(optimizer).",
        )
    for name, component in inventory.components.items():
        state = intent.get(name, State())
        if not state.sets_trainability or component.manager:
            continue
        learning = [ref for ref in component.parameters if ref.tensor.requires_grad]
        frozen = [ref for ref in component.parameters if not ref.tensor.requires_grad]
        left_out = [ref for ref in learning if id(ref.tensor) not in stepped]
        stale = [r for r in frozen if r.tensor.grad is not None and id(r.tensor) not in stepped]
        text = None
        if "embedding" in state.selectors and not attached.own_optimizers():
            text = (
                "its embeddings learn and no optimizer is attached, so weight decay will change "
                "every other token. Call placer.attach(optimizer)"
            )
        elif left_out and groups:
            text = (
                f"{len(left_out)} trainable parameters are in no attached optimizer, such as "
                f"{component.path(left_out[0])}. Build it from placer.trainable_parameters()"
            )
        elif stale and not groups:
            text = (
                f"{component.path(stale[0])} is frozen but has a gradient, which an optimizer "
                "would still apply. Call zero_grad(), or placer.attach(optimizer)"
            )
        elif state.training and not learning and any(id(r.tensor) in averaged for r in frozen):
            text = "its parameters are frozen, so stepping the EMA would overwrite the average"
        if text:
            yield Finding("optimizer", name, f"{name}: {text}.")


def checkpointing(inventory: Inventory, intent: Mapping[str, State]) -> Iterator[Finding]:
    for name, component in inventory.components.items():
        root, state = component.roots[0], intent.get(name, State())
        if not (state.learns and huggingface.is_checkpointed(component.modules)):
            continue
        embedding = huggingface.token_embedding(root) if huggingface.is_transformers(root) else None
        fed = embedding and (torch_private.has_forward_hooks(embedding) or _any_learns(embedding))
        if embedding is not None and not fed and huggingface.is_reentrant(component.modules):
            yield Finding(
                "checkpointing",
                name,
                f"{name}: reentrant checkpointing has no input that requires grad, so nothing in "
                "it will learn. Pass use_reentrant=False, or call enable_input_require_grads().",
            )


def _any_learns(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def workload(
    inventory: Inventory, attached: TrackedOptimizers, plan: PlanConfig
) -> Iterator[Finding]:
    """Where the run is not the one that the plan's estimates describe."""
    said, train = plan.workload, plan.train_states(inventory.components)
    for name, component in inventory.components.items():
        state, texts = train.get(name, State()), []
        ranks = peft.ranks(component.modules)
        if said.lora_rank and state.learns and ranks and max(ranks) != said.lora_rank:
            texts.append(f"lora_rank is {said.lora_rank}, but its LoRA has rank {max(ranks)}")
        is_on = huggingface.is_checkpointed(component.modules)
        if state.training and {said.gradient_checkpointing, is_on} == {True, False}:
            word = "on" if is_on else "off"
            texts.append(f"gradient_checkpointing is {not is_on}, but it is turned {word}")
        method = plan.quantization(name)
        if method and not has_quantized_weights(component.modules):
            texts.append(f"quantize says {method}, but it is not quantised")
        is_tiled = any(getattr(root, "use_tiling", False) for root in component.roots)
        tiling_differs = {said.vae_tiling, is_tiled} == {True, False}
        if tiling_differs and _answers_for_tiling(inventory, component):
            word = "on" if is_tiled else "off"
            texts.append(f"vae_tiling is {not is_tiled}, but it is turned {word}")
        for text in texts:
            yield Finding("workload", name, f"{name}: workload.{text}.")
        if streamer := Streamer.among(component.hook_sets):
            for warning in _streaming(component, streamer):
                yield Finding("workload", name, warning)
    for optimizer in attached.optimizers:
        if said.optimizer and not _is_of_kind(optimizer, said.optimizer):
            kind = type(optimizer).__name__
            text = f"workload.optimizer is {said.optimizer}, but a {kind} is attached."
            yield Finding("workload", "optimizer", text)
    if attached.emas and said.ema is False:
        yield Finding("workload", "ema", "workload.ema is false, but an EMA is attached.")


def _answers_for_tiling(inventory: Inventory, component: ComponentInventory) -> bool:
    """A VAE does, unless it cannot tile and another of its role can."""
    if inventory.roles.of(component.name) != "vae":
        return False
    if any(map(huggingface.can_tile, component.roots)):
        return True
    return not any(map(huggingface.can_tile, inventory.roots_in_role("vae")))


def _streaming(component: ComponentInventory, streamer: Streamer) -> Iterator[str]:
    """Where streaming saves less memory, or takes more time, than its count suggests."""
    name, sizes = component.name, [block.nbytes for block in streamer.blocks]
    if warning := saves_nothing(name, sizes):
        yield warning
    prefixes = tuple(f"{block.name}.".removeprefix(f"{name}.") for block in streamer.blocks)
    staying = {
        id(ref.tensor): ref
        for ref in component.refs
        if ref.kind != "gradient" and spans.has_bytes(ref.tensor) and not ref.tensor.is_cpu
        if id(ref.tensor) not in component.adapters and component.path(ref).startswith(prefixes)
    }
    size = sum(ref.tensor.nbytes for ref in staying.values())
    if size > sum(sizes):
        largest = max(staying.values(), key=lambda ref: ref.tensor.nbytes)
        yield (
            f"Streaming moves only {format_size(sum(sizes))} of the blocks of {name!r}, and "
            f"{format_size(size)} stay on the device, such as {component.path(largest)}. What is "
            "shared, plain buffers and attributes are not streamed, nor is what learns without "
            "stream_trainable."
        )
    pieces = [host for block in streamer.blocks for _, host in block.pieces()]
    pageable = sum(host.nbytes for host in pieces if not host.is_pinned())
    # A few bytes, such as the biases that bitsandbytes casts, cost no time.
    if can_pin() and pageable > sum(sizes) // 20:
        yield (
            f"{format_size(pageable)} of the streamed blocks of {name!r} are not pinned, so their "
            "uploads are slow and cannot overlap with compute. Raise pinned_memory."
        )


def _is_of_kind(optimizer: torch.optim.Optimizer, said: str) -> bool:
    """Adam and AdamW keep the same state, so one passes for the other."""
    name = type(optimizer).__name__.lower()
    family = said.removesuffix("8bit").removesuffix("_bf16").removesuffix("w")
    bits = getattr(getattr(optimizer, "args", None), "optim_bits", None)
    is_8bit = "8bit" in name if bits is None else bits == 8
    return family in name and is_8bit == said.endswith("8bit")
