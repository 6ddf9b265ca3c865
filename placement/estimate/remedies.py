"""The changes that can make a plan take less memory, in the order of their cost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from placement.estimate.memory import Result
from placement.policy import roles
from placement.policy.formats import schema
from placement.policy.phases import overlay_state
from placement.policy.plan import Plan, overlay_of
from placement.policy.quantization import FP8, LIBRARIES, NF4
from placement.policy.rules import ACCELERATOR, HOST
from placement.policy.state import RELEASED
from placement.policy.streaming import SLOTS


@attrs.frozen
class Remedy:
    what: str
    duty: str | None
    """What the trainer must do itself."""
    data: Mapping[str, Any]
    beneath: Mapping[str, Any] = attrs.field(factory=dict)
    """Settings that hold unless another change speaks of them."""
    streaming: Streaming | None = None
    lossy: bool = False


@attrs.frozen
class Streaming:
    """A change with a count, which the search lowers."""

    name: str
    blocks: int
    others: Mapping[str, int]
    """The counts of the other components that this name addresses as a role."""
    phases: Sequence[str]
    """Where else the component is on the device."""
    with_own_count: Sequence[str]
    """Those of them that do not stream as `train` does."""

    def change(self, count: int, in_train: int | None = None) -> Remedy:
        def spread(counts: Mapping[str, Mapping[str, int]]) -> dict[str, Any]:
            phases = {
                phase: {name: {"stream_blocks": number} for name, number in numbers.items()}
                for phase, numbers in counts.items()
            }
            return {"phases": phases}

        listed = self.with_own_count if in_train is None else self.phases
        counts = {phase: {self.name: count} for phase in listed}
        counts["train"] = {self.name: count if in_train is None else in_train}
        what = f"Stream {count} of the {self.blocks} blocks of {self.name}"
        what += "" if in_train is None else f", but {in_train} in train"
        what = what if count else f"Stop streaming {self.name}"
        return Remedy(what, None, spread(counts), spread({"train": self.others}), self)


def lossless(plan: Plan, start: Result) -> Iterator[Remedy]:
    """The changes that leave a run's results as they are, the cheapest first."""
    train = start["phases"]["train"]["components"]

    def idle(role: str) -> bool:
        members = roles.addressed(role, train)
        return bool(members) and not any(train[name]["trainable_parameters"] for name in members)

    def resident(role: str) -> bool:
        return any(train[name]["device"] == ACCELERATOR for name in roles.addressed(role, train))

    for role, flag, things, phase in (
        ("vae", "cached_latents", "latents", "cache_latents"),
        ("text_encoder", "unload_text_encoder", "text embeddings", "cache_text"),
    ):
        if idle(role) and resident(role) and phase in plan.phases:
            duty = f"compute them once, in the phase {phase}"
            yield Remedy(f"Cache the {things}", duty, {"flags": {flag: True}})
    if idle("text_encoder") and "cache_text" in plan.phases:
        encoders = ["text_encoder", *roles.addressed("text_encoder", overlay_of(plan, "train"))]
        yield Remedy(
            "Release the text encoders when they are not in use",
            "pass loaders, or use Placer.from_pretrained",
            {
                "flags": {"unload_text_encoder": True},
                "phases": {"train": {key: {"device": RELEASED} for key in encoders}},
            },
        )
    if {"sample", "cache_text", "denoise", "decode"} <= set(plan.phases):
        duty = "sample in the phases cache_text, denoise and decode, in turn"
        yield Remedy("Split sampling", duty, {"phases": {"sample": None}})
    resting = [phase for phase in plan.phases if phase in schema.PHASE_NAMES[1:-1]]
    parked = {name: {"device": HOST} for name in roles.ATTACHED[: 1 + bool(plan.workload.ema)]}
    learners = [name for name, component in train.items() if component["trainable_parameters"]]
    phases = {
        phase: parked
        for phase in resting
        if any(_device(start, phase, n) == ACCELERATOR for n in learners)
    }
    if phases:
        yield Remedy("Park the optimizer outside training", "attach it", {"phases": phases})
    if not plan.workload.gradient_checkpointing:
        data = {"workload": {"gradient_checkpointing": True}}
        yield Remedy("Checkpoint gradients", "turn checkpointing on in the model", data)
    streamable = [
        name
        for name, component in train.items()
        if roles.role_of(name) in (*roles.DENOISERS, "text_encoder")
        and component["trainable"] in ("none", "lora", "embedding", ["lora", "embedding"])
        and component["blocks"] > SLOTS
    ]
    for name in sorted(streamable, key=lambda name: -train[name]["weight_bytes"]):
        # A role's key would address its other members, which have other numbers of blocks.
        others = [other for other in roles.addressed(name, train) if other != name]
        pinned = {other: train[other]["stream_blocks"] for other in others}
        there = [p for p in plan.phases[1:] if _device(start, p, name) == ACCELERATOR]
        states = {phase: overlay_state(overlay_of(plan, phase), name) for phase in there}
        own = [
            phase for phase, state in states.items() if state and state.stream_blocks is not None
        ]
        blocks = train[name]["blocks"]
        yield Streaming(name, blocks, pinned, there, own).change(blocks)
    training = {name: {"offload_activations": True} for name in train if train[name]["training"]}
    if training:
        yield Remedy("Offload activations", None, {"phases": {"train": training}})


def residences(plan: Plan, start: Result) -> Iterator[list[Remedy]]:
    """Parking as planned, and then none for the denoiser, which spares the host its copy."""
    yield []
    train = start["phases"]["train"]["components"]
    large = [name for name in train if roles.role_of(name) in (*roles.DENOISERS, "adapter")]
    names = [name for name in large if _device(start, "train", name) == ACCELERATOR]
    phases = {
        phase: {name: {"device": ACCELERATOR} for name in names}
        for phase in plan.phases
        if any(_device(start, phase, name) == HOST for name in names)
    }
    if phases and start["host_budget"]:
        what = f"Keep {', '.join(names)} on the device in every phase"
        yield [Remedy(what, "load with Placer.from_pretrained", {"phases": phases})]


def _device(result: Result, phase: str, name: str) -> object:
    return result["phases"][phase]["components"][name]["device"]


def quantisations(plan: Plan, start: Result) -> Iterator[list[Remedy]]:
    """No quantisation, and then ever more of it. This alone changes a run's results."""
    train = start["phases"]["train"]["components"]

    def quantise(role: str, method: str) -> list[Remedy]:
        members = roles.addressed(role, train)
        given = [roles.lookup(plan.workload.quantize, name) for name in members]
        frozen = all(train[name]["trainable"] in ("none", "lora") for name in members)
        if not members or not frozen or {NF4, method} & set(given):
            return []
        what = f"Quantise {', '.join(members)} to {method}, which changes the results"
        data = {"workload": {"quantize": dict.fromkeys(members, method)}}
        return [
            Remedy(what, f"quantise the linear layers with {LIBRARIES[method]}", data, lossy=True)
        ]

    yield []
    for text, denoiser in ((FP8, None), (FP8, FP8), (NF4, FP8), (NF4, NF4)):
        changes = quantise("text_encoder", text)
        for role in roles.DENOISERS if denoiser else ():
            changes += quantise(role, str(denoiser))
        if changes:
            yield changes
