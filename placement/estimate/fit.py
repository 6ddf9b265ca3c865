"""The least costly changes that bring a plan within its budgets."""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from placement.errors import PlanError
from placement.estimate.memory import Budgets, Result, estimate
from placement.estimate.models import Model
from placement.policy import roles, schema
from placement.policy.blocks import SLOTS
from placement.policy.plan import Plan, amended
from placement.policy.rules import ACCELERATOR, HOST
from placement.policy.state import RELEASED
from placement.policy.units import GIB, MIB


@attrs.frozen
class Change:
    what: str
    duty: str | None
    """What the trainer must do itself."""
    data: Mapping[str, Any]
    streaming: Streaming | None = None
    beneath: Mapping[str, Any] = attrs.field(factory=dict)
    """Settings that hold unless another change speaks of them."""


@attrs.frozen
class Streaming:
    """A change with a count, which the search lowers. Other phases stream as `train` does."""

    name: str
    others: Mapping[str, int]
    blocks: int

    def change(self, count: int) -> Change:
        def streams(counts: Mapping[str, int]) -> dict[str, Any]:
            return {"phases": {"train": {n: {"stream_blocks": c} for n, c in counts.items()}}}

        what = f"Stream {count} of the {self.blocks} blocks of {self.name}"
        return Change(what, None, streams({self.name: count}), self, streams(self.others))


@attrs.frozen
class Fit:
    plan: Plan
    result: Result
    changes: Sequence[Change]


def needs(result: Result) -> Budgets:
    """The smallest budgets that a plan fits."""
    memories = [phase["memory"] for phase in result["phases"].values()]
    device = max(memory["peak"] + memory["allowance"] for memory in memories)
    return Budgets(device, max(memory["host"] for memory in memories))


def fit(plan: Plan, model: Model, budgets: Budgets) -> Fit | Budgets:
    """The plan that fits, or else the budgets nearest to these that some plan does fit."""
    start = estimate(plan, model, budgets)
    if any(None in phase["memory"].values() for phase in start["phases"].values()):
        raise PlanError(" ".join(["cannot fit a plan whose memory is not known.", *start["notes"]]))
    search = _Search(plan, model, budgets)
    lossless = list(_lossless(plan, start))
    for quantisation in _quantisations(plan, start):
        for count in range(len(lossless) + 1):
            if found := search.attempt([*lossless[:count], *quantisation]):
                return search.prune(found)
    return _smallest(search.tried, budgets)


def _smallest(tried: Sequence[Budgets], budgets: Budgets) -> Budgets:
    """Keep to one budget if any plan does. Sizes are rounded up to how they are printed."""

    def distance(need: Budgets) -> tuple[int, ...]:
        device, host = need.device or 0, need.host or 0
        over_device = max(0, device - (budgets.device or device))
        over_host = max(0, host - (budgets.host or host))
        return bool(over_device) + bool(over_host), bool(over_host), over_device, over_host, host

    def round_up(size: int | None) -> int:
        unit = GIB / 100 if (size or 0) >= GIB else MIB / 10
        return math.ceil(math.ceil((size or 0) / unit) * unit)

    best = min(tried, key=distance)
    return Budgets(round_up(best.device), round_up(best.host))


@attrs.define
class _Search:
    plan: Plan
    model: Model
    budgets: Budgets
    tried: list[Budgets] = attrs.field(factory=list)

    def evaluate(self, changes: Sequence[Change]) -> Fit:
        data: dict[str, Any] = {}
        # Earlier changes win: a phase that one removed must not come back through a later one.
        for layer in (*(c.beneath for c in changes), *(c.data for c in changes[::-1])):
            data = schema.merge(data, layer)
        plan = amended(self.plan, data)
        result = estimate(plan, self.model, self.budgets)
        if not any(None in phase["memory"].values() for phase in result["phases"].values()):
            self.tried.append(needs(result))
        return Fit(plan, result, changes)

    def attempt(self, changes: Sequence[Change]) -> Fit | None:
        """Try these changes, streaming no more blocks than the device needs."""
        found = self.evaluate(changes)
        if _over_device(found):
            return None
        for index, change in list(enumerate(changes))[::-1]:
            if change.streaming:
                found = self._fewest(found.changes, index, change.streaming)
        return found if found.result["fits"] else None

    def _fewest(self, changes: Sequence[Change], index: int, streaming: Streaming) -> Fit:
        def with_count(count: int) -> Fit:
            return self.evaluate([*changes[:index], streaming.change(count), *changes[index + 1 :]])

        counts = range(streaming.blocks)
        fewest = bisect.bisect(counts, False, key=lambda n: not _over_device(with_count(n)))
        return with_count(fewest)

    def prune(self, found: Fit) -> Fit:
        """Drop each change that the later ones made needless, the costliest first."""
        for change in found.changes[::-1]:
            with contextlib.suppress(PlanError):
                fewer = self.evaluate([other for other in found.changes if other is not change])
                found = fewer if fewer.result["fits"] else found
        return found


def _over_device(found: Fit) -> bool:
    phases = found.result["phases"].values()
    return any(over["budget"] == "device" for phase in phases for over in phase["over"])


def _lossless(plan: Plan, start: Result) -> Iterator[Change]:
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
            yield Change(f"Cache the {things}", duty, {"flags": {flag: True}})
    if idle("text_encoder") and "cache_text" in plan.phases:
        yield Change(
            "Release the text encoders when they are not in use",
            "pass loaders, or use Placer.from_pretrained",
            {
                "flags": {"unload_text_encoder": True},
                "phases": {"train": {"text_encoder": {"device": RELEASED}}},
            },
        )
    if {"sample", "cache_text", "denoise", "decode"} <= set(plan.phases):
        duty = "sample in the phases cache_text, denoise and decode, in turn"
        yield Change("Split sampling", duty, {"phases": {"sample": None}})
    resting = [phase for phase in plan.phases if phase in schema.PHASE_NAMES[1:-1]]
    parked = {name: {"device": HOST} for name in roles.ATTACHED[: 1 + bool(plan.workload.ema)]}
    learners = [name for name, component in train.items() if component["trainable_parameters"]]
    phases = {
        phase: parked
        for phase in resting
        if any(start["phases"][phase]["components"][n]["device"] == ACCELERATOR for n in learners)
    }
    if phases:
        yield Change("Park the optimizer outside training", "attach it", {"phases": phases})
    if not plan.workload.gradient_checkpointing:
        data = {"workload": {"gradient_checkpointing": True}}
        yield Change("Checkpoint gradients", "turn checkpointing on in the model", data)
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
        yield Streaming(name, pinned, train[name]["blocks"]).change(train[name]["blocks"])
    training = {name: {"offload_activations": True} for name in train if train[name]["training"]}
    if training:
        yield Change("Offload activations", None, {"phases": {"train": training}})


def _quantisations(plan: Plan, start: Result) -> Iterator[list[Change]]:
    """No quantisation, and then ever more of it. This alone changes a run's results."""
    train = start["phases"]["train"]["components"]

    def quantise(role: str, method: str) -> list[Change]:
        members = roles.addressed(role, train)
        given = [roles.lookup(plan.workload.quantize, name) for name in members]
        frozen = all(train[name]["trainable"] in ("none", "lora") for name in members)
        if not members or not frozen or {"nf4", method} & set(given):
            return []
        library = "torchao or optimum-quanto" if method == "fp8" else "bitsandbytes"
        what = f"Quantise {', '.join(members)} to {method}, which changes the results"
        data = {"workload": {"quantize": dict.fromkeys(members, method)}}
        return [Change(what, f"quantise the linear layers with {library}", data)]

    yield []
    for text, denoiser in (("fp8", None), ("fp8", "fp8"), ("nf4", "fp8"), ("nf4", "nf4")):
        changes = quantise("text_encoder", text)
        for role in roles.DENOISERS if denoiser else ():
            changes += quantise(role, str(denoiser))
        if changes:
            yield changes
