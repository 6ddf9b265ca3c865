"""Findings: the ways in which a live run has parted from its plan, or will fail in silence."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch

from placement.audit import UNACCOUNTED_FROM
from placement.policy import roles
from placement.policy.state import State, Workload
from placement.policy.streaming import saves_nothing
from placement.policy.units import format_size
from placement.runtime.diagnostics import records as ledger
from placement.runtime.libraries import huggingface, peft
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU, NOWHERE
from placement.runtime.modules.inventory import WEIGHT, Holdings, Inventory, is_quantised
from placement.runtime.modules.optimizers import Attached
from placement.runtime.offload.streamer import Streamer
from placement.runtime.transition import diff as changes
from placement.runtime.transition.target import Target


@attrs.frozen
class Finding:
    """Something wrong. `kind` is drift, leak, optimizer, checkpointing or workload."""

    kind: str
    component: str | None
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def drift(
    inventory: Inventory, target: Target, dtypes: Mapping[Any, Mapping[str, torch.dtype]]
) -> Iterator[Finding]:
    mend = "Apply the phase again to mend it."
    for holdings in inventory.everything():
        name = holdings.name
        moved = []
        for held in changes.misplaced(inventory, holdings, target):
            tensor, place = held.tensor, target.places[id(held.tensor)]
            if not spans.has_bytes(tensor) or place == NOWHERE == inventory.place(tensor):
                continue
            if place in (CPU, NOWHERE) and not tensor.is_cpu and held.kind != WEIGHT:
                yield Finding(
                    "leak",
                    name,
                    f"{name}.{holdings.path(held)} holds {format_size(tensor.nbytes)} "
                    f"({tensor.nbytes} bytes) on {tensor.device}, though it should be off it.",
                )
            else:
                moved.append(held)
        if moved:
            tensor = moved[0].tensor
            now, due = (_name(p) for p in (inventory.place(tensor), target.places[id(tensor)]))
            example = f"{holdings.path(moved[0])} is {now}, not {due}"
            yield Finding("drift", name, f"{name}: {len(moved)} tensors moved: {example}. {mend}")
        if modules := changes.wrong_modes(holdings, target):
            mode = "train" if modules[0].training else "eval"
            text = f"{len(modules)} modules are in {mode} mode, against the plan"
            yield Finding("drift", name, f"{name}: {text}. {mend}")
        if flipped := changes.wrong_trainability(holdings, target):
            example = f"{holdings.path(flipped[0])} has {flipped[0].tensor.requires_grad}"
            text = f"requires_grad changed for {len(flipped)} parameters: {example}"
            yield Finding("drift", name, f"{name}: {text}. {mend}")
        yield from _dtype_drift(holdings, dtypes)


def _name(place: torch.device) -> str:
    return "released" if place == NOWHERE else f"on {place}"


def _dtype_drift(
    holdings: Holdings, dtypes: Mapping[Any, Mapping[str, torch.dtype]]
) -> Iterator[Finding]:
    recast = [
        (held, was)
        for held in holdings.parameters
        if (was := dtypes.get(held.holder, {}).get(held.key)) not in (None, held.tensor.dtype)
        # bitsandbytes casts its layers' biases by itself.
        and not is_quantised(held.holder._parameters.get("weight", held.tensor))
    ]
    if recast:
        held, was = recast[0]
        yield Finding(
            "drift",
            holdings.name,
            f"{holdings.name}: the dtype of {len(recast)} parameters changed: "
            f"{holdings.path(held)} is {held.tensor.dtype}, not {was}. Use autocast to sample, "
            "instead of casting the pipeline.",
        )


def unaccounted(inventory: Inventory, device: torch.device) -> Iterator[Finding]:
    if device != CPU:
        rest = torch.accelerator.memory_allocated(device) - ledger.accounted(inventory, device)
        if rest >= UNACCOUNTED_FROM:
            text = f"{format_size(rest)} on {device} belong to no component"
            yield Finding("leak", None, f"{text}. Look for kept outputs, graphs and old models.")


def optimizers(
    inventory: Inventory, attached: Attached, intent: Mapping[str, State]
) -> Iterator[Finding]:
    groups = [group for optimizer in attached.optimizers for group in optimizer.param_groups]
    stepped = {id(parameter) for group in groups for parameter in group["params"]}
    averaged = {id(parameter) for followed in attached.emas.values() for parameter in followed}
    for name, holdings in inventory.components.items():
        state = intent.get(name, State())
        if not state.sets_trainability or holdings.manager:
            continue
        learning = [held for held in holdings.parameters if held.tensor.requires_grad]
        frozen = [held for held in holdings.parameters if not held.tensor.requires_grad]
        left_out = [held for held in learning if id(held.tensor) not in stepped]
        stale = [h for h in frozen if h.tensor.grad is not None and id(h.tensor) not in stepped]
        text = None
        if "embedding" in (state.trainable or ()) and not groups:
            text = (
                "its embeddings learn and no optimizer is attached, so weight decay will change "
                "every other token. Call placer.attach(optimizer)"
            )
        elif left_out and groups:
            text = (
                f"{len(left_out)} trainable parameters are in no attached optimizer, such as "
                f"{holdings.path(left_out[0])}. Build it from placer.trainable_parameters()"
            )
        elif stale and not groups:
            text = (
                f"{holdings.path(stale[0])} is frozen but has a gradient, which an optimizer "
                "would still apply. Call zero_grad(), or placer.attach(optimizer)"
            )
        elif state.training and not learning and any(id(h.tensor) in averaged for h in frozen):
            text = "its parameters are frozen, so stepping the EMA would overwrite the average"
        if text:
            yield Finding("optimizer", name, f"{name}: {text}.")


def checkpointing(inventory: Inventory, intent: Mapping[str, State]) -> Iterator[Finding]:
    for name, holdings in inventory.components.items():
        root, state = holdings.roots[0], intent.get(name, State())
        if not (state.learns and huggingface.is_checkpointed(holdings.modules)):
            continue
        embedding = huggingface.token_embedding(root) if huggingface.is_transformers(root) else None
        fed = embedding and (embedding._forward_hooks or _any_learns(embedding))
        if embedding is not None and not fed and huggingface.is_reentrant(holdings.modules):
            yield Finding(
                "checkpointing",
                name,
                f"{name}: reentrant checkpointing has no input that requires grad, so nothing in "
                "it will learn. Pass use_reentrant=False, or call enable_input_require_grads().",
            )


def _any_learns(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def workload(
    inventory: Inventory, attached: Attached, said: Workload, train: Mapping[str, State]
) -> Iterator[Finding]:
    """Where the run is not the one that the plan's estimates describe."""
    for name, holdings in inventory.components.items():
        state, texts = train.get(name, State()), []
        ranks = peft.ranks(holdings.modules)
        if said.lora_rank and state.learns and ranks and max(ranks) != said.lora_rank:
            texts.append(f"lora_rank is {said.lora_rank}, but its LoRA has rank {max(ranks)}")
        is_on = huggingface.is_checkpointed(holdings.modules)
        if state.training and {said.gradient_checkpointing, is_on} == {True, False}:
            word = "on" if is_on else "off"
            texts.append(f"gradient_checkpointing is {not is_on}, but it is turned {word}")
        method = roles.lookup(said.quantize, name) or "none"
        if method != "none" and not any(is_quantised(h.tensor) for h in holdings.parameters):
            texts.append(f"quantize says {method}, but it is not quantised")
        for text in texts:
            yield Finding("workload", name, f"{name}: workload.{text}.")
        streamer = Streamer.among(holdings.attachments)
        if streamer and (warning := saves_nothing(name, [b.nbytes for b in streamer.blocks])):
            yield Finding("workload", name, warning)
    for optimizer in attached.optimizers:
        kind = type(optimizer).__name__
        family = (said.optimizer or "").removesuffix("8bit").removesuffix("_bf16").rstrip("w")
        bits = getattr(getattr(optimizer, "args", None), "optim_bits", 8 if "8bit" in kind else 32)
        if said.optimizer and (
            family not in kind.lower() or said.optimizer.endswith("8bit") != (bits == 8)
        ):
            text = f"workload.optimizer is {said.optimizer}, but a {kind} is attached."
            yield Finding("workload", "optimizer", text)
    if attached.emas and said.ema is False:
        yield Finding("workload", "ema", "workload.ema is false, but an EMA is attached.")
