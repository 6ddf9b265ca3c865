"""The changes that can make a plan take less memory, in the order of their cost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from placement.estimate.result import ComponentResult, Result
from placement.policy import roles
from placement.policy.formats import schema
from placement.policy.phases import overlay_state
from placement.policy.plan import Plan, overlay_of
from placement.policy.quantization import FP8, LIBRARIES, NF4
from placement.policy.rules import ACCELERATOR, HOST
from placement.policy.state import RELEASED
from placement.policy.streaming import BUFFERS


@attrs.frozen
class Remedy:
    """One change to a plan. `data` is laid over the plan, as a preset that extends it would be."""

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

        what = f"Stream {count} of the {self.blocks} blocks of {self.name}"
        if in_train is None:
            counts = {phase: {self.name: count} for phase in (*self.with_own_count, "train")}
        else:
            counts = {phase: {self.name: count} for phase in self.phases}
            counts["train"] = {self.name: in_train}
            what += f", but {in_train} in train"
        if not count:
            what = f"Stop streaming {self.name}"
        return Remedy(what, None, spread(counts), spread({"train": self.others}), self)


def lossless(plan: Plan, start: Result) -> Iterator[Remedy]:
    """The changes that leave a run's results as they are, the cheapest first."""
    train = start["phases"]["train"]["components"]
    yield from _caching(plan, train)
    if {"sample", "cache_text", "denoise", "decode"} <= set(plan.phases):
        duty = "sample in the phases cache_text, denoise and decode, in turn"
        yield Remedy("Split sampling", duty, {"phases": {"sample": None}})
    yield from _parking_the_optimizer(plan, start)
    if not plan.workload.gradient_checkpointing:
        data = {"workload": {"gradient_checkpointing": True}}
        yield Remedy("Checkpoint gradients", "turn checkpointing on in the model", data)
    yield from _streaming(plan, start)
    training = {name: {"offload_activations": True} for name in train if train[name]["training"]}
    if training:
        yield Remedy("Offload activations", None, {"phases": {"train": training}})


def _caching(plan: Plan, train: Mapping[str, ComponentResult]) -> Iterator[Remedy]:
    def is_frozen(role: str) -> bool:
        members = roles.addressed(role, train)
        return bool(members) and not any(train[name]["trainable_parameters"] for name in members)

    def is_resident(role: str) -> bool:
        return any(train[name]["device"] == ACCELERATOR for name in roles.addressed(role, train))

    for role, flag, things, phase in (
        ("vae", "cached_latents", "latents", "cache_latents"),
        ("text_encoder", "unload_text_encoder", "text embeddings", "cache_text"),
    ):
        if is_frozen(role) and is_resident(role) and phase in plan.phases:
            duty = f"compute them once, in the phase {phase}"
            yield Remedy(f"Cache the {things}", duty, {"flags": {flag: True}})
    if is_frozen("text_encoder") and "cache_text" in plan.phases:
        encoders = ["text_encoder", *roles.addressed("text_encoder", overlay_of(plan, "train"))]
        yield Remedy(
            "Release the text encoders when they are not in use",
            "pass loaders, or use Placer.from_pretrained",
            {
                "flags": {"unload_text_encoder": True},
                "phases": {"train": {key: {"device": RELEASED} for key in encoders}},
            },
        )


def _parking_the_optimizer(plan: Plan, start: Result) -> Iterator[Remedy]:
    train = start["phases"]["train"]["components"]
    learners = [name for name, component in train.items() if component["trainable_parameters"]]
    parked = {"optimizer": {"device": HOST}}
    if plan.workload.ema:
        parked["ema"] = {"device": HOST}
    phases = {}
    for phase in plan.phases:
        is_resting = phase in schema.PHASE_NAMES and phase not in ("train", "unload")
        if is_resting and any(_device(start, phase, name) == ACCELERATOR for name in learners):
            phases[phase] = parked
    if phases:
        yield Remedy("Park the optimizer outside training", "attach it", {"phases": phases})


def _streaming(plan: Plan, start: Result) -> Iterator[Remedy]:
    """Every block of each frozen denoiser and encoder, the largest component first."""
    train = start["phases"]["train"]["components"]
    for name in sorted(train, key=lambda name: -(train[name]["weight_bytes"] or 0)):
        blocks = train[name]["blocks"] or 0
        is_large = roles.role_of(name) in (*roles.DENOISERS, "text_encoder")
        is_frozen = train[name]["trainable"] in ("none", "lora", "embedding", ["lora", "embedding"])
        if not (is_large and is_frozen and blocks > BUFFERS):
            continue
        # A role's key would address its other members, which have other numbers of blocks.
        others = [other for other in roles.addressed(name, train) if other != name]
        counts = {other: train[other]["stream_blocks"] for other in others}
        there = [phase for phase in plan.phases[1:] if _device(start, phase, name) == ACCELERATOR]
        with_own_count = [phase for phase in there if _has_own_count(plan, phase, name)]
        yield Streaming(name, blocks, counts, there, with_own_count).change(blocks)


def _has_own_count(plan: Plan, phase: str, name: str) -> bool:
    state = overlay_state(overlay_of(plan, phase), name)
    return state is not None and state.stream_blocks is not None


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
