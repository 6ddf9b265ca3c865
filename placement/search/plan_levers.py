"""The levers of a plan that a Placer carries out, in the order of their cost."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from placement.estimate import workloads
from placement.estimate.catalog import Model
from placement.estimate.result import Result
from placement.plan import schema, stepping
from placement.plan.config import PlanConfig
from placement.plan.quantization import FP8, LIBRARIES, NF4
from placement.plan.roles import DENOISERS
from placement.plan.state import RUNNING, Place
from placement.plan.streaming import BUFFERS
from placement.search import speed_levers
from placement.search.levers import Change, Lever, Levers, Price

_EXPERTS = ("transformer", "transformer_2")
_STEP_ON_ONE_DEVICE = ("adamw8bit", "prodigy")
"""Optimizers whose parameters share some state, and so cannot be partly on the host."""
_LITTLE_STATE = ("adafactor", "sgd")
_NOT_IN_BLOCKS = ("none", "lora", "embedding", ["lora", "embedding"])
"""What may learn in a component whose blocks' own weights are frozen."""
_IN_BACKWARD = {"phases": {"train": {"optimizer": {"step_in_backward": True}}}}
_IN_BACKWARD_DUTY = "attach the optimizer, and neither accumulate gradients nor clip their norm"


def levers_for(plan: PlanConfig, model: Model, start: Result, may_ask_trainer: bool) -> Levers:
    """`start` is the plan's dry run. A lever with a duty is left out unless `may_ask_trainer`."""

    def is_allowed(*levers: Lever) -> bool:
        return may_ask_trainer or not any(lever.has_duty for lever in levers)

    on_cpu = list(speed_levers.stepping_on_cpu(plan)) if is_fine_tune(start) else []
    steppings = list(_steppings(plan, start, on_cpu))
    last_resorts = []
    for residence, step in itertools.product(_residences(plan, start), steppings):
        if is_allowed(*step, *residence):
            last_resorts.append([*step, *residence])
    quantizers = []
    if not any(map(plan.quantization, model.roles.addressed("unet", model.tables))):
        for method in (FP8, NF4):
            quantizers += _quantizing(plan, model, start, "unet", method)
    return Levers(
        free=list(filter(is_allowed, _free(plan, start))),
        costly=list(_costly(plan, model, start)),
        last_resorts=last_resorts,
        quantizers=quantizers,
        for_speed=[*speed_levers.undoing_the_preset(plan, start), *on_cpu],
    )


def _switch(what: str, data: Mapping[str, Any], duty: str | None = None) -> Lever:
    return Lever([Change(what, data, duty)])


@attrs.frozen(kw_only=True)
class _Streaming:
    """How one component may stream its blocks."""

    name: str
    blocks: int
    others: Mapping[str, int]
    """The counts of the other components that this name addresses as a role."""
    phases: Sequence[str]
    """Where else than in `train` the component is on the device."""
    with_own_count: Sequence[str]
    """Those of them that do not stream as `train` does."""
    with_learners: bool
    fewest: int
    is_sharded: bool
    """FSDP2 offloads the same blocks in every phase."""

    def lever(self) -> Lever:
        if self.is_sharded:  # It has no buffers of ours, so each block saves its bytes.
            return Lever([self._change(count) for count in range(self.fewest, self.blocks + 1)])
        counts = [count for count in _useful_counts(self.blocks) if count >= self.fewest]
        finer = functools.cache(functools.partial(self._lever_for_train, counts))
        return Lever([self._change(count) for count in counts], finer=finer)

    def _lever_for_train(self, counts: Sequence[int], step: int) -> Lever:
        """Sampling may need more blocks off the card than training does."""
        fewer = [self._change(counts[step], in_train) for in_train in counts[:step]]
        return Lever([*fewer, self._change(counts[step])])

    def _change(self, count: int, in_train: int | None = None) -> Change:
        what = f"Stream {count} of the {self.blocks} blocks of {self.name}"
        if in_train is None:
            counts = dict.fromkeys((*self.with_own_count, "train"), count)
        else:
            counts = dict.fromkeys(self.phases, count) | {"train": in_train}
            what += f", but {in_train} in train"
        phases = {phase: {self.name: {"stream_blocks": n}} for phase, n in counts.items()}
        if not count:
            what = f"Stop streaming {self.name}"
        elif self.with_learners:
            phases["train"][self.name]["stream_trainable"] = True
            what += ", with the weights that learn"
        unchanged = {name: {"stream_blocks": n} for name, n in self.others.items()}
        return Change(what, {"phases": phases}, beneath={"phases": {"train": unchanged}})


def _useful_counts(blocks: int) -> list[int]:
    """No more blocks than there are buffers would save nothing."""
    return [0, *range(BUFFERS + 1, blocks + 1)]


def _free(plan: PlanConfig, start: Result) -> Iterator[Lever]:
    """The changes that leave a run's results as they are, the cheapest first."""
    yield from _caching(plan, start)
    yield from _sampling_on_demand(plan, start)
    yield from _parking_the_optimizer(plan, start)
    if not plan.workload.gradient_checkpointing:
        data: dict[str, Any] = {"workload": {"gradient_checkpointing": True}}
        yield _switch("Checkpoint gradients", data, _duty(plan, "turn checkpointing on"))
    yield from _experts_in_turn(plan, start)
    train = start["phases"]["train"]["components"]
    has_state = plan.workload.optimizer not in _LITTLE_STATE
    if is_fine_tune(start) and has_state and not stepping.why_not_state_on_host(plan):
        data = {"phases": {"train": {"optimizer": {"device": Place.HOST}}}}
        yield _switch("Keep the attached optimizer's state on the host", data)
    yield from _releasing_denoisers(plan, start)
    yield from _streaming(plan, start)
    yield from _keeping_on_disk(plan, start)
    training = {name: {"offload_activations": True} for name in train if train[name]["training"]}
    if training:
        yield _switch("Offload activations", {"phases": {"train": training}})


def _steppings(plan: PlanConfig, start: Result, on_cpu: list[Lever]) -> Iterator[list[Lever]]:
    """The loop as it is, with the card's step or the CPU's, and then a step in backward."""
    yield []
    if on_cpu:
        yield on_cpu
    # A plan that does not say how many processes it has may be run by several.
    may_have_ranks = plan.parallel is not None and plan.workload.processes != 1
    if is_fine_tune(start) and not (may_have_ranks or stepping.why_not_step_in_backward(plan)):
        yield [_switch("Step each block in backward", _IN_BACKWARD, _IN_BACKWARD_DUTY)]


def is_fine_tune(start: Result) -> bool:
    train = start["phases"]["train"]["components"].values()
    return any(component["trainable"] not in (None, *_NOT_IN_BLOCKS) for component in train)


def _duty(plan: PlanConfig, duty: str) -> str | None:
    """What the workload says is the trainer's to do, unless the Placer applies it."""
    return None if plan.workload.apply else duty


def _caching(plan: PlanConfig, start: Result) -> Iterator[Lever]:
    train, roles = start["phases"]["train"]["components"], plan.roles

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
            yield _switch(f"Cache the {things}", {"flags": {flag: True}}, duty)
    if is_frozen("text_encoder") and "cache_text" in plan.phases:
        encoders = ["text_encoder", *roles.addressed("text_encoder", plan.overlays["train"])]
        released = {key: {"device": Place.RELEASED} for key in encoders}
        data = {"flags": {"unload_text_encoder": True}, "phases": {"train": released}}
        what = "Release the text encoders when they are not in use"
        caching = "compute the text embeddings once, in the phase cache_text"
        is_idle = not runs("text_encoder")
        yield Lever(
            [Change(what, data, None if is_idle else caching)], is_welcome=lambda _: is_idle
        )


def _sampling_on_demand(plan: PlanConfig, start: Result) -> Iterator[Lever]:
    """A LoRA network runs inside its host, and so stays."""
    for phase in ("sample", "denoise"):
        components = start["phases"][phase]["components"] if phase in plan.phases else {}
        names = [name for name in components if plan.roles.of(name) not in (None, "lora")]
        running = [name for name in names if components[name]["device"] in RUNNING]
        if len(running) > 1 and any(
            _device(start, phase, name) != Place.ON_DEMAND for name in running
        ):
            states = {name: {"device": Place.ON_DEMAND} for name in running}
            what = f"{phase.capitalize()} with each component on demand"
            yield Lever([Change(what, {}, beneath={"phases": {phase: states}})])


def _experts_in_turn(plan: PlanConfig, start: Result) -> Iterator[Lever]:
    """A step calls only one of the two. A teacher is no expert: it is called in every step."""
    train = start["phases"]["train"]["components"]
    if not all(name in train and train[name]["device"] == Place.ACCELERATOR for name in _EXPERTS):
        return
    duty = None
    if any(train[name]["trainable"] not in ("none", "lora") for name in _EXPERTS):
        if plan.workload.optimizer in _STEP_ON_ONE_DEVICE:
            return
        duty = "attach the optimizer, which then steps the waiting expert on the host"
    states = {name: {"device": Place.ON_DEMAND} for name in _EXPERTS}
    yield _switch("Let the two experts take turns", {"phases": {"train": states}}, duty)


def _parking_the_optimizer(plan: PlanConfig, start: Result) -> Iterator[Lever]:
    train = start["phases"]["train"]["components"]
    learners = [name for name, component in train.items() if component["trainable_parameters"]]
    parked = {"optimizer": {"device": Place.HOST}}
    if plan.workload.ema:
        parked["ema"] = {"device": Place.HOST}
    phases = {}
    for phase in plan.phases:
        is_resting = phase in schema.PHASE_NAMES and phase not in ("train", "unload")
        if is_resting and any(
            _device(start, phase, name) == Place.ACCELERATOR for name in learners
        ):
            phases[phase] = parked
    if phases:
        yield _switch("Park the optimizer outside training", {"phases": phases}, "attach it")


def _streaming(plan: PlanConfig, start: Result) -> Iterator[Lever]:
    """Every block of each denoiser and encoder, the largest component first."""
    train, roles = start["phases"]["train"]["components"], plan.roles
    for name in sorted(train, key=lambda name: -(train[name]["weight_bytes"] or 0)):
        blocks = train[name]["blocks"] or 0
        is_large = roles.of(name) in (*DENOISERS, "text_encoder")
        learns = train[name]["trainable"] not in _NOT_IN_BLOCKS
        if (
            not is_large
            or blocks <= BUFFERS
            or (learns and stepping.why_not_stream_trainable(plan))
        ):
            continue
        # A role's key would address its other members, which have other numbers of blocks.
        others = [other for other in roles.addressed(name, train) if other != name]
        there = [phase for phase in plan.phases[1:] if _device(start, phase, name) in RUNNING]
        own = [p for p in there if plan.written_state(p, name).stream_blocks is not None]
        # A count that the user wrote is lowered only to fit, and never for speed.
        is_kept = start["fits"] and not plan.is_shipped(
            plan.setting_at("train", name, "stream_blocks")
        )
        yield _Streaming(
            name=name,
            blocks=blocks,
            others={other: train[other]["stream_blocks"] for other in others},
            phases=there,
            with_own_count=own,
            with_learners=learns,
            fewest=train[name]["stream_blocks"] if is_kept else 0,
            is_sharded=_is_sharded(plan, start, name),
        ).lever()


def _is_sharded(plan: PlanConfig, start: Result, name: str) -> bool:
    train = plan.train_states(start["phases"]["train"]["components"])
    return name in train and plan.shards(name, train[name])


def _frozen_and_large(plan: PlanConfig, start: Result, *roles: str) -> list[str]:
    """Those in these roles whose blocks are their checkpoint's, the largest first."""
    train = start["phases"]["train"]["components"]
    names = [name for name in train if plan.roles.of(name) in roles]
    names = [name for name in names if not _is_sharded(plan, start, name)]
    frozen = [name for name in names if train[name]["trainable"] in ("none", "lora")]
    return sorted(frozen, key=lambda name: -(train[name]["weight_bytes"] or 0))


def _releasing_denoisers(plan: PlanConfig, start: Result) -> Iterator[Lever]:
    """Then it needs no RAM while it is off the card, and keeps no copy there while it is on."""
    names = _frozen_and_large(plan, start, *DENOISERS)

    def is_never_fetched(result: Result) -> bool:
        """Its copy in RAM then serves no sample and no step."""
        states = [phase["components"][n] for phase in result["phases"].values() for n in names]
        return not any(
            each["device"] == Place.ON_DEMAND or each["stream_blocks"] for each in states
        )

    if names:
        data = {"phases": {"train": {name: {"waits": Place.RELEASED} for name in names}}}
        what = f"Release {', '.join(names)} in the phases that do not run it"
        yield Lever([Change(what, data)], is_welcome=is_never_fetched)


def _keeping_on_disk(plan: PlanConfig, start: Result) -> Iterator[Lever]:
    """`plans.py` lowers each count to that of the blocks that are streamed."""
    if not start["host_budget"]:
        return
    train = start["phases"]["train"]["components"]
    states, has_experts = plan.train_states(train), all(name in train for name in _EXPERTS)
    for name in _frozen_and_large(plan, start, *DENOISERS, "text_encoder"):
        blocks = train[name]["blocks"] or 0
        if blocks <= BUFFERS:
            continue
        others = [other for other in plan.roles.addressed(name, train) if other != name]
        unchanged = {other: {"disk_blocks": states[other].disk_blocks or 0} for other in others}
        changes = []
        # An expert's blocks in RAM would be read, pinned and proved again at each of its turns.
        for count in [blocks] if has_experts and name in _EXPERTS else range(1, blocks + 1):
            which = "all" if count == blocks else f"{count} of"
            what = f"Read {which} the streamed blocks of {name} from its checkpoint"
            data = {"phases": {"train": {name: {"disk_blocks": count}}}}
            changes.append(Change(what, data, beneath={"phases": {"train": unchanged}}))
        yield Lever(changes, saves="host")


def _residences(plan: PlanConfig, start: Result) -> Iterator[list[Lever]]:
    """Parking as planned, and then none for the denoiser, which spares the host its copy."""
    yield []
    train = start["phases"]["train"]["components"]
    large = [name for name in train if plan.roles.of(name) in (*DENOISERS, "adapter")]
    names = [name for name in large if _device(start, "train", name) == Place.ACCELERATOR]
    phases = {
        phase: {name: {"device": Place.ACCELERATOR} for name in names}
        for phase in plan.phases
        if phase in ("sample", "denoise")
        or any(_device(start, phase, n) == Place.HOST for n in names)
    }
    if names and phases and start["host_budget"]:
        what = f"Keep {', '.join(names)} on the device in every phase"
        yield [_switch(what, {"phases": phases}, "load with Placer.from_pretrained")]


def _device(result: Result, phase: str, name: str) -> object:
    return result["phases"][phase]["components"][name]["device"]


def _costly(plan: PlanConfig, model: Model, start: Result) -> Iterator[list[Lever]]:
    """The changes that alter a run's results: none, and then ever more. Tiling alters least."""
    tiling = _tiling(plan, model)
    for quantization in _quantizations(plan, model, start):
        yield quantization
        if tiling:
            yield [tiling, *quantization]


def _tiling(plan: PlanConfig, model: Model) -> Lever | None:
    vaes = [model.tables[name] for name in model.roles.addressed("vae", model.tables)]
    tiled = attrs.evolve(workloads.complete(plan, model), vae_tiling=True)
    would_tile = any(table and workloads.would_tile(tiled, table.geometry) for table in vaes)
    if plan.workload.vae_tiling or not would_tile:
        return None
    data = {"workload": {"vae_tiling": True}}
    duty = _duty(plan, "call its enable_tiling()")
    return Lever([Change("Tile the VAE, which changes the results", data, duty)], Price.RESULTS)


def _is_packed(model: Model, name: str) -> bool:
    table = model.tables[name]
    return table is not None and bool(table.packings)


def _quantizing(
    plan: PlanConfig, model: Model, start: Result, role: str, method: str
) -> list[Lever]:
    """The change that quantises a role's members, if they are frozen and it would shrink them."""
    train, roles = start["phases"]["train"]["components"], plan.roles
    members = roles.addressed(role, train)
    given = [roles.lookup(plan.workload.quantize, name) for name in members]
    frozen = all(train[name]["trainable"] in ("none", "lora") for name in members)
    members = [name for name in members if not _is_packed(model, name)]
    if not members or not frozen or {NF4, method} & set(given):
        return []
    what = f"Quantise {', '.join(members)} to {method}, which changes the results"
    data = {"workload": {"quantize": dict.fromkeys(members, method)}}
    duty = _duty(plan, f"quantise the linear layers with {LIBRARIES[method]}")
    return [Lever([Change(what, data, duty)], Price.RESULTS, quantizes_denoiser=role == "unet")]


def _quantizations(plan: PlanConfig, model: Model, start: Result) -> Iterator[list[Lever]]:
    yield []
    for text, denoiser in ((FP8, None), (FP8, FP8), (NF4, FP8), (NF4, NF4)):
        changes = _quantizing(plan, model, start, "text_encoder", text)
        for role in DENOISERS if denoiser else ():
            changes += _quantizing(plan, model, start, role, str(denoiser))
        if changes:
            yield changes
