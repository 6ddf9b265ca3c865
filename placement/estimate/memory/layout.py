"""Each phase as it is when entered from `train`: where the weights are, and which of them learn."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping

import attrs

from placement.errors import PlanError
from placement.estimate.memory import refusals
from placement.estimate.memory.weights import (
    ComponentWeights,
    Keys,
    ModelWeights,
    SharedWeights,
    WeightSet,
    trainability_of,
    weigh,
)
from placement.estimate.run import Run
from placement.models.parameters import WeightSettings, parameters_of
from placement.models.table import Table
from placement.plan.config import PlanConfig
from placement.plan.parameters import most_demanding, select, unmatched_globs
from placement.plan.roles import ATTACHED
from placement.plan.state import RUNNING, Place, State, States
from placement.plan.stepping import steps_in_backward
from placement.plan.streaming import choose_blocks


@attrs.frozen(kw_only=True)
class ComponentInPhase:
    """`weights` and `learners` are `None` where its size is not known."""

    name: str
    role: str | None
    state: State
    """The phase's state over that of `train`, with `requires_grad` put as a selector."""
    place: Place
    weights: ComponentWeights | None
    learners: WeightSet | None
    streamed: Mapping[int, int]
    """The bytes of each streamed block, by its index."""
    streams_learners: bool
    """Whether those blocks include the weights that learn."""
    trains: bool
    """Whether this phase runs it with gradients."""

    @property
    def blocks_on_host(self) -> Collection[int]:
        """Those whose learners, with their gradients and optimizer state, wait on the host."""
        return self.streamed if self.streams_learners else ()

    @property
    def learns(self) -> bool:
        return bool(self.state.selectors if self.learners is None else self.learners.weights)


@attrs.frozen(kw_only=True)
class ShareInPhase:
    """A share, or for an on-demand component the part of it that stays or the part that visits."""

    share: SharedWeights
    weights: WeightSet
    place: Place
    optimised: WeightSet
    """The part that has gradients and optimizer state."""
    streamed: int
    """The bytes that wait on the host although its place is the device."""


@attrs.frozen(kw_only=True)
class PhaseLayout:
    """Components say what runs. Shares say what takes memory, with every byte counted once."""

    name: str
    components: Mapping[str, ComponentInPhase]
    shares: list[ShareInPhase]
    attached: Mapping[str, str]
    """The device that the phase names for the optimizer or the EMA."""
    steps_in_backward: bool
    """If the phase does not train, this is as in `train`, since it says which gradients exist."""
    state_visits: bool
    """Whether the phase trains with the optimizer's state on the host."""
    rounds: bool
    """Whether 16-bit learners are stepped in fp32, as by a Placer and no other trainer."""


def place_of(plan: PlanConfig, device: str) -> Place:
    if device in tuple(Place):
        return Place(device)
    index, own_index = (name.partition(":")[2] or "0" for name in (device, plan.device))
    return Place.ACCELERATOR if index == own_index else Place.ELSEWHERE


def lay_out(run: Run, phases: Mapping[str, States]) -> dict[str, PhaseLayout]:
    """`phases` has what each phase itself asks of the components that it addresses."""
    plan, model, parameters = run.plan, run.model, {}
    for name, table in model.tables.items():
        if table is not None:
            settings = WeightSettings()
            if not table.is_prepared:
                settings = _weight_settings(run, name, table, phases)
            parameters[name] = parameters_of(name, table, settings)
    learning = [trainability_of(states) for states in phases.values()]
    weights = weigh(model.roles, parameters, plan.dtypes, learning)
    refusals.check_tiling(plan, model)
    refusals.check_learning(plan, model, weights, phases)
    return {
        name: _Phase(run, weights, name, phases["train"], states).lay_out()
        for name, states in phases.items()
    }


def _weight_settings(
    run: Run, name: str, table: Table, phases: Mapping[str, States]
) -> WeightSettings:
    """A component is taken to have a LoRA if a selector needs one, or the flags train one."""
    plan, workload = run.plan, run.workload
    plain = WeightSettings(quantize=plan.quantization(name))
    with_lora = attrs.evolve(plain, lora=workload.lora_targets, rank=workload.lora_rank)
    selectors = {s for states in phases.values() for s in states.get(name, State()).selectors}
    if "lora" in selectors or _keeps_flagged_lora(plan, name, phases["train"]):
        return with_lora
    if _a_glob_needs_lora(name, table, plain, with_lora, frozenset(selectors)):
        return with_lora
    return plain


@functools.lru_cache(maxsize=64)
def _a_glob_needs_lora(
    name: str,
    table: Table,
    plain: WeightSettings,
    with_lora: WeightSettings,
    selectors: frozenset[str],
) -> bool:
    globs = unmatched_globs(parameters_of(name, table, plain), selectors)
    return bool(globs and select(parameters_of(name, table, with_lora), globs))


def _keeps_flagged_lora(plan: PlanConfig, name: str, train: States) -> bool:
    """Whether the flags give it a LoRA, which `requires_grad` in `train` leaves learning."""
    flagged = plan.flagged_states("train", train).get(plan.roles.of(name) or "", State())
    return "lora" in flagged.selectors and train.get(name, State()).requires_grad is not None


def _one_place(places: Iterable[Place]) -> Place:
    found = most_demanding(places, Place.HOST, Place.RELEASED)
    return Place.ACCELERATOR if Place.ACCELERATOR in found else min(found)


class _Phase:
    """Lays out one phase, by applying `train` and then the phase's own states, as a Placer does."""

    def __init__(
        self,
        run: Run,
        weights: ModelWeights,
        name: str,
        train: States,
        own: States,
    ) -> None:
        self._plan, self._model, self._weights = run.plan, run.model, weights
        self._run = run
        self._name, self._train, self._own = name, train, own
        steps = (trainability_of(train), trainability_of(own))
        self._requiring_grad: Keys = weights.requiring_grad(*steps)
        self._optimised: Keys = weights.optimised(*steps)

    def lay_out(self) -> PhaseLayout:
        components = {name: self._component(name) for name in self._model.tables}
        shares = []
        for share in self._weights.shares:
            holder = components[share.holders[0]]
            for weights, place in self._parts_of(share, holder):
                found = ShareInPhase(
                    share=share,
                    weights=weights,
                    place=place,
                    optimised=weights.among(self._optimised),
                    streamed=sum(
                        weights.streamable_in(holder.streamed, self._staying(holder.state))
                    ),
                )
                shares.append(found)
        named = {name: self._own.get(name, State()).device for name in ATTACHED}
        attached = {name: device for name, device in named.items() if device}
        trains = any(component.trains for component in components.values())
        return PhaseLayout(
            name=self._name,
            components=components,
            shares=shares,
            attached=attached,
            steps_in_backward=steps_in_backward(self._own if trains else self._train),
            state_visits=trains and attached.get("optimizer") == Place.HOST,
            rounds=self._plan.stochastic_rounding is not False
            and self._run.habits.rounds_stochastically,
        )

    def _staying(self, state: State) -> Keys:
        """What streamed blocks leave on the device."""
        return Keys() if state.stream_trainable else self._requiring_grad

    def _parts_of(
        self, share: SharedWeights, holder: ComponentInPhase
    ) -> list[tuple[WeightSet, Place]]:
        place = self._place_of_share(share)
        if place != Place.ON_DEMAND:
            return [(share.weights, place)]
        if len(share.holders) > 1 or holder.weights is None:  # What is shared never leaves.
            return [(share.weights, Place.ACCELERATOR)]
        first = () if holder.state.waits == Place.RELEASED else holder.weights.table.first
        under_ddp = (self._plan.workload.processes or 1) > 1
        staying, moving = share.weights.split_for_visits(first, self._requiring_grad, under_ddp)
        return [(staying, Place.ACCELERATOR), (moving, Place.ON_DEMAND)]

    def _place_of_share(self, share: SharedWeights) -> Place:
        """A holder that no phase has placed wants the share to stay where it is."""
        place = place_of(self._plan, share.place)
        trained = [self._train.get(name, State()).device for name in share.holders]
        own = [self._own.get(name, State()).device for name in share.holders]
        for devices in (trained, [new or old for new, old in zip(own, trained, strict=True)]):
            place = _one_place(place_of(self._plan, device or place) for device in devices)
        return place

    def _place_of_component(self, name: str, state: State) -> Place:
        if state.device is not None:
            return place_of(self._plan, state.device)
        shares = [share for share in self._weights.shares if share.holders == (name,)]
        return _one_place([Place.HOST, *(place_of(self._plan, share.place) for share in shares)])

    def _component(self, name: str) -> ComponentInPhase:
        own = self._own.get(name, State())
        state = own.over(self._train.get(name, State()))
        weights = self._weights.components.get(name)
        learners = None
        if weights is not None:
            learners = weights.among(self._requiring_grad if state.sets_trainability else Keys())
        if state.requires_grad is not None:
            selector = "all" if state.requires_grad else self._what_still_learns(name, learners)
            state = attrs.evolve(state, trainable=selector, requires_grad=None)
        place = self._place_of_component(name, state)
        learns = bool(state.selectors or (learners and learners.weights))
        return ComponentInPhase(
            name=name,
            role=self._model.roles.of(name),
            state=state,
            place=place,
            weights=weights,
            learners=learners,
            streamed=self._streamed(name, state, weights) if place in RUNNING else {},
            streams_learners=bool(state.stream_trainable),
            trains=learns and bool(state.training or own.learns or self._name == "train"),
        )

    def _what_still_learns(self, name: str, learners: WeightSet | None) -> str:
        """`requires_grad: false` speaks for the base weights, and leaves a LoRA as it is."""
        if learners is not None:
            has_lora = learners.adapter_bytes > 0
        else:
            in_train = self._train.get(name, State()).selectors
            has_lora = "lora" in in_train or _keeps_flagged_lora(self._plan, name, self._train)
        return "lora" if has_lora else "none"

    def _streamed(
        self, name: str, state: State, weights: ComponentWeights | None
    ) -> dict[int, int]:
        if weights is None or not state.stream_blocks:
            return {}
        sizes = weights.streamable_in(range(weights.table.blocks), self._staying(state))
        try:
            chosen = choose_blocks(name, state.stream_blocks, sizes)
        except PlanError as error:
            at = self._plan.setting_at(self._name, name, "stream_blocks")
            raise at.error(str(error)) from None
        return {index: sizes[index] for index in chosen}
