"""The changes that can make a plan take less memory, in the order of their cost."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from placement.estimate import workloads
from placement.estimate.catalog import Model
from placement.estimate.memory.layout import RUNNING
from placement.estimate.result import Result
from placement.plan import schema, stepping
from placement.plan.plan import Plan, overlay_of, roles_of, written_state
from placement.plan.quantization import FP8, LIBRARIES, NF4
from placement.plan.roles import DENOISERS
from placement.plan.rules import ACCELERATOR, HOST
from placement.plan.state import ON_DEMAND, RELEASED
from placement.plan.streaming import BUFFERS
from placement.version import installed

_EXPERTS = ("transformer", "transformer_2")
_STEP_ON_ONE_DEVICE = ("adamw8bit", "prodigy")
"""Optimizers whose parameters share some state, and so cannot be partly on the host."""
_LITTLE_STATE = ("adafactor", "sgd")
_NOT_IN_BLOCKS = ("none", "lora", "embedding", ["lora", "embedding"])
"""What may learn in a component whose blocks' own weights are frozen."""
_IN_BACKWARD = {"phases": {"train": {"optimizer": {"step_in_backward": True}}}}
_IN_BACKWARD_DUTY = "attach the optimizer, and neither accumulate gradients nor clip their norm"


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
    with_learners: bool = False
    steps_in_backward: bool = False
    """Whether the learners must be stepped on the device, since the host cannot do it."""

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
        data, duty = spread(counts), None
        if not count:
            what = f"Stop streaming {self.name}"
        elif self.with_learners:
            data["phases"]["train"][self.name]["stream_trainable"] = True
            what += ", with the weights that learn"
            if self.steps_in_backward:
                what += ", and step each block in backward"
                data, duty = schema.merge(data, _IN_BACKWARD), _IN_BACKWARD_DUTY
        return Remedy(what, duty, data, spread({"train": self.others}), self)


def lossless(plan: Plan, start: Result) -> Iterator[Remedy]:
    """The changes that leave a run's results as they are, the cheapest first."""
    yield from _caching(plan, start)
    yield from _sampling_on_demand(plan, start)
    yield from _parking_the_optimizer(plan, start)
    if not plan.workload.gradient_checkpointing:
        data: dict[str, Any] = {"workload": {"gradient_checkpointing": True}}
        yield Remedy("Checkpoint gradients", _duty(plan, "turn checkpointing on"), data)
    yield from _experts_in_turn(plan, start)
    train = start["phases"]["train"]["components"]
    has_state = plan.workload.optimizer not in _LITTLE_STATE
    if is_fine_tune(start) and has_state and not stepping.why_not_state_on_host(plan):
        data = {"phases": {"train": {"optimizer": {"device": HOST}}}}
        yield Remedy("Keep the attached optimizer's state on the host", None, data)
    yield from _streaming(plan, start)
    training = {name: {"offload_activations": True} for name in train if train[name]["training"]}
    if training:
        yield Remedy("Offload activations", None, {"phases": {"train": training}})


def steppings(plan: Plan, start: Result) -> Iterator[list[Remedy]]:
    """The training loop as it is, and then with a step in backward."""
    yield []
    if is_fine_tune(start) and not stepping.why_not_step_in_backward(plan):
        yield [Remedy("Step each block in backward", _IN_BACKWARD_DUTY, _IN_BACKWARD)]


def is_fine_tune(start: Result) -> bool:
    train = start["phases"]["train"]["components"].values()
    return any(component["trainable"] not in (None, *_NOT_IN_BLOCKS) for component in train)


def _duty(plan: Plan, duty: str) -> str | None:
    """What the workload says is the trainer's to do, unless the Placer applies it."""
    return None if plan.workload.apply else duty


def _caching(plan: Plan, start: Result) -> Iterator[Remedy]:
    train, roles = start["phases"]["train"]["components"], roles_of(plan)

    def is_frozen(role: str) -> bool:
        members = roles.addressed(role, train)
        return bool(members) and not any(train[name]["trainable_parameters"] for name in members)

    def runs(role: str) -> bool:
        return any(train[name]["device"] in RUNNING for name in roles.addressed(role, train))

    for role, flag, things, phase in (
        ("vae", "cached_latents", "latents", "cache_latents"),
        ("text_encoder", "unload_text_encoder", "text embeddings", "cache_text"),
    ):
        if is_frozen(role) and runs(role) and phase in plan.phases:
            duty = f"compute them once, in the phase {phase}"
            yield Remedy(f"Cache the {things}", duty, {"flags": {flag: True}})
    if is_frozen("text_encoder") and "cache_text" in plan.phases:
        encoders = ["text_encoder", *roles.addressed("text_encoder", overlay_of(plan, "train"))]
        caching = "compute the text embeddings once, in the phase cache_text"
        yield Remedy(
            "Release the text encoders when they are not in use",
            caching if runs("text_encoder") else None,
            {
                "flags": {"unload_text_encoder": True},
                "phases": {"train": {key: {"device": RELEASED} for key in encoders}},
            },
        )


def _sampling_on_demand(plan: Plan, start: Result) -> Iterator[Remedy]:
    """A LoRA network runs inside its host, and so stays."""
    phases = {}
    for phase in ("sample", "denoise"):
        components = start["phases"][phase]["components"] if phase in plan.phases else {}
        names = [name for name in components if roles_of(plan).of(name) not in (None, "lora")]
        running = [name for name in names if components[name]["device"] in RUNNING]
        if len(running) > 1 and any(_device(start, phase, name) != ON_DEMAND for name in running):
            phases[phase] = {name: {"device": ON_DEMAND} for name in running}
    for phase, states in phases.items():
        what = f"{phase.capitalize()} with each component on demand"
        yield Remedy(what, None, {}, beneath={"phases": {phase: states}})


def _experts_in_turn(plan: Plan, start: Result) -> Iterator[Remedy]:
    """A step calls only one of the two. A teacher is no expert: it is called in every step."""
    train = start["phases"]["train"]["components"]
    if not all(name in train and train[name]["device"] == ACCELERATOR for name in _EXPERTS):
        return
    duty = None
    if any(train[name]["trainable"] not in ("none", "lora") for name in _EXPERTS):
        if plan.workload.optimizer in _STEP_ON_ONE_DEVICE:
            return
        duty = "attach the optimizer, which then steps the waiting expert on the host"
    states = {name: {"device": ON_DEMAND} for name in _EXPERTS}
    yield Remedy("Let the two experts take turns", duty, {"phases": {"train": states}})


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
    """Every block of each denoiser and encoder, the largest component first."""
    in_backward = plan.workload.optimizer == "adamw8bit" and not _has_8_bit_step_on_host()
    why_not = (
        stepping.why_not_step_in_backward if in_backward else stepping.why_not_stream_trainable
    )
    train, roles = start["phases"]["train"]["components"], roles_of(plan)
    for name in sorted(train, key=lambda name: -(train[name]["weight_bytes"] or 0)):
        blocks = train[name]["blocks"] or 0
        is_large = roles.of(name) in (*DENOISERS, "text_encoder")
        learns = train[name]["trainable"] not in _NOT_IN_BLOCKS
        if not is_large or blocks <= BUFFERS or (learns and why_not(plan)):
            continue
        # A role's key would address its other members, which have other numbers of blocks.
        others = [other for other in roles.addressed(name, train) if other != name]
        counts = {other: train[other]["stream_blocks"] for other in others}
        there = [phase for phase in plan.phases[1:] if _device(start, phase, name) in RUNNING]
        with_own_count = [
            p for p in there if written_state(plan, p, name).stream_blocks is not None
        ]
        streaming = Streaming(name, blocks, counts, there, with_own_count, learns, in_backward)
        yield streaming.change(blocks)


def _has_8_bit_step_on_host() -> bool:
    return installed("bitsandbytes") >= (0, 50)


def residences(plan: Plan, start: Result) -> Iterator[list[Remedy]]:
    """Parking as planned, and then none for the denoiser, which spares the host its copy."""
    yield []
    train = start["phases"]["train"]["components"]
    large = [name for name in train if roles_of(plan).of(name) in (*DENOISERS, "adapter")]
    names = [name for name in large if _device(start, "train", name) == ACCELERATOR]
    phases = {
        phase: {name: {"device": ACCELERATOR} for name in names}
        for phase in plan.phases
        if phase in ("sample", "denoise") or any(_device(start, phase, n) == HOST for n in names)
    }
    if names and phases and start["host_budget"]:
        what = f"Keep {', '.join(names)} on the device in every phase"
        yield [Remedy(what, "load with Placer.from_pretrained", {"phases": phases})]


def _device(result: Result, phase: str, name: str) -> object:
    return result["phases"][phase]["components"][name]["device"]


def lossy(plan: Plan, model: Model, start: Result) -> Iterator[list[Remedy]]:
    """The changes that alter a run's results: none, and then ever more. Tiling alters least."""
    tiling = _tiling(plan, model)
    for quantization in _quantizations(plan, start):
        yield quantization
        if tiling:
            yield [tiling, *quantization]


def _tiling(plan: Plan, model: Model) -> Remedy | None:
    vaes = [model.tables[name] for name in model.roles.addressed("vae", model.tables)]
    tiled = attrs.evolve(workloads.complete(plan, model), vae_tiling=True)
    would_tile = any(table and workloads.would_tile(tiled, table.geometry) for table in vaes)
    if plan.workload.vae_tiling or not would_tile:
        return None
    data = {"workload": {"vae_tiling": True}}
    duty = _duty(plan, "call its enable_tiling()")
    return Remedy("Tile the VAE, which changes the results", duty, data, lossy=True)


def quantizing(plan: Plan, start: Result, role: str, method: str) -> list[Remedy]:
    """The change that quantises a role's members, if they are frozen and it would shrink them."""
    train, roles = start["phases"]["train"]["components"], roles_of(plan)
    members = roles.addressed(role, train)
    given = [roles.lookup(plan.workload.quantize, name) for name in members]
    frozen = all(train[name]["trainable"] in ("none", "lora") for name in members)
    if not members or not frozen or {NF4, method} & set(given):
        return []
    what = f"Quantise {', '.join(members)} to {method}, which changes the results"
    data = {"workload": {"quantize": dict.fromkeys(members, method)}}
    duty = _duty(plan, f"quantise the linear layers with {LIBRARIES[method]}")
    return [Remedy(what, duty, data, lossy=True)]


def _quantizations(plan: Plan, start: Result) -> Iterator[list[Remedy]]:
    yield []
    for text, denoiser in ((FP8, None), (FP8, FP8), (NF4, FP8), (NF4, NF4)):
        changes = quantizing(plan, start, "text_encoder", text)
        for role in DENOISERS if denoiser else ():
            changes += quantizing(plan, start, role, str(denoiser))
        if changes:
            yield changes
