"""Each phase as it is when entered from `train`: where the weights are, and which of them learn."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping

import attrs

from placement.errors import PlanError
from placement.estimate.habits import Swapping
from placement.estimate.memory import refusals
from placement.estimate.memory.weight_groups import LearningKeys, split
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
from placement.plan.intent import updated
from placement.plan.parallel import can_share
from placement.plan.parameters import most_demanding, select, unmatched_globs
from placement.plan.quantization import FP8
from placement.plan.residency import (
    Conditions,
    Residency,
    WeightGroup,
    keeps_learners,
    residency_of,
)
from placement.plan.roles import ATTACHED, DENOISERS
from placement.plan.state import RUNNING, Place, State, States
from placement.plan.stepping import steps_in_backward, steps_on_cpu
from placement.plan.streaming import (
    buffer_bytes,
    choose_blocks,
    choose_disk_blocks,
    keeps_first_blocks,
)

_PLACES = {place.value: place for place in Place}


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
    on_disk: Mapping[int, int] = attrs.field(factory=dict)
    """The same for what of them stays in the checkpoint."""
    buffers: int = 0
    """The device memory that they still take: above all, that through which they pass."""
    keeps_blocks: bool = False
    """Whether the blocks that end a backward stay in those buffers until the next forward."""
    not_streamed: Keys
    """What those blocks leave on the device."""
    trains: bool
    """Whether this phase runs it with gradients."""
    is_cached: bool = False
    """Whether a machine's ranks read its frozen weights from one copy, in the system's cache."""

    @property
    def is_sharded(self) -> bool:
        return bool(self.weights and self.weights.gathered_bytes)

    @property
    def blocks_on_host(self) -> Collection[int]:
        """Those whose learners, with their gradients and optimizer state, wait on the host."""
        return self.streamed if self.state.stream_trainable else ()

    @property
    def learns(self) -> bool:
        return bool(self.state.selectors if self.learners is None else self.learners.weights)


@attrs.frozen(kw_only=True)
class GroupInPhase:
    """Weights that the same components hold, and that have one residency unless streamed."""

    shared: SharedWeights
    holder: ComponentInPhase
    """The first of those components."""
    facts: WeightGroup
    conditions: Conditions
    weights: WeightSet
    optimized: WeightSet
    """The part that has gradients and optimizer state."""
    streamed: int
    """The bytes that are in streamed blocks."""
    on_disk: int
    """The part of those that `disk_blocks` selects."""

    def residency(
        self, is_called: bool = False, is_streamed: bool = False, is_on_disk: bool = False
    ) -> Residency:
        facts = self.facts._replace(is_streamed=is_streamed, is_on_disk=is_on_disk)
        if is_on_disk:  # These are frozen, whatever else is in the group.
            facts = facts._replace(is_in_checkpoint=True)
        return residency_of(facts, self.conditions._replace(is_called=is_called))

    def optimized_parts(self) -> Iterator[tuple[WeightSet, Collection[int]]]:
        """Each with the blocks in which it is streamed. What has been frozen since `train` is."""
        staying = self.optimized.among(self.holder.not_streamed)
        if len(staying.weights) == len(self.optimized.weights) or not self.holder.streamed:
            yield self.optimized, ()
        else:
            yield staying, ()
            yield self.optimized.without(self.holder.not_streamed), self.holder.streamed


@attrs.frozen(kw_only=True)
class PhaseLayout:
    """Components say what runs. Groups say what takes memory, with every byte counted once."""

    name: str
    components: Mapping[str, ComponentInPhase]
    groups: list[GroupInPhase]
    attached: Mapping[str, str]
    """The device that the phase names for the optimizer or the EMA."""
    steps_in_backward: bool
    """If the phase does not train, this is as in `train`, since it says which gradients exist."""
    steps_on_cpu: bool
    """Whether the CPU steps streamed learners."""
    learners_visit: bool
    """Whether `step()` brings streamed learners to the card instead, as a Placer's does."""
    state_visits: bool
    """Whether the phase trains with the optimizer's state on the host."""
    rounds: bool
    """Whether 16-bit learners are stepped in fp32, as by a Placer and no other trainer."""

    def takes_turns(self, component: ComponentInPhase) -> bool:
        """One that is on demand but has nothing to send away makes no other visitor leave."""
        visits = [group.residency().visits for group in self.groups if group.holder is component]
        return component.place is Place.ON_DEMAND and (component.weights is None or any(visits))


def place_of(plan: PlanConfig, device: str) -> Place:
    if device in _PLACES:
        return _PLACES[device]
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
    learning = frozenset(map(trainability_of, phases.values()))
    sharded = [name for name in parameters if plan.shards(name, phases["train"].get(name, State()))]
    ranks = tuple((name, run.workload.processes) for name in sharded)
    dtypes = tuple(plan.dtypes.items())
    weights = weigh(model.roles, tuple(parameters.items()), dtypes, learning, ranks)
    # Every component is taken to have a checkpoint that can be read a tensor at a time.
    cached = [name for name in parameters if can_share(plan, name, phases)]
    refusals.check_tiling(plan, model)
    refusals.check_sharding(plan, model)
    refusals.check_learning(plan, model, weights, phases)
    return {
        name: _Phase(run, weights, name, phases["train"], states, cached).lay_out()
        for name, states in phases.items()
    }


def _weight_settings(
    run: Run, name: str, table: Table, phases: Mapping[str, States]
) -> WeightSettings:
    """A component is taken to have a LoRA if a selector needs one, or the flags train one."""
    plan, workload = run.plan, run.workload
    plain = WeightSettings(quantize=None if table.packings else plan.quantization(name))
    if plain.quantize == FP8 and plan.roles.of(name) in DENOISERS:
        plain = attrs.evolve(plain, fp8_layout=run.habits.fp8_layout)
    has_head = run.habits.unties_token_table or (plain.quantize and run.habits.adds_language_head)
    if has_head and plan.roles.of(name) == "text_encoder":
        plain = attrs.evolve(plain, adds_language_head=True)
    with_lora = attrs.evolve(
        plain, lora=workload.lora_targets, rank=workload.lora_rank, adapter=run.habits.adapter
    )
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
        cached: Collection[str],
    ) -> None:
        self._plan, self._model, self._weights = run.plan, run.model, weights
        self._run, self._cached = run, cached
        self._name, self._train, self._own = name, train, own
        steps = (trainability_of(train), trainability_of(own))
        self._requiring_grad: Keys = weights.requiring_grad(*steps)
        optimized, synced = weights.optimized(*steps), self._synced()
        self._learning = LearningKeys(self._requiring_grad, optimized, synced)

    def lay_out(self) -> PhaseLayout:
        components = {name: self._component(name) for name in self._model.tables}
        named = {name: self._own.get(name, State()).device for name in ATTACHED}
        attached = {name: device for name, device in named.items() if device}
        groups: list[GroupInPhase] = []
        for shared in self._weights.by_holders:
            holder = components[shared.holders[0]]
            groups += self._groups(shared, holder, self._conditions(holder, attached))
        trains = any(component.trains for component in components.values())
        stepping = self._own if trains else self._train
        in_backward = steps_in_backward(stepping)
        on_cpu = steps_on_cpu(stepping, self._run.workload.optimizer)
        return PhaseLayout(
            name=self._name,
            components=components,
            groups=groups,
            attached=attached,
            steps_in_backward=in_backward,
            steps_on_cpu=on_cpu,
            learners_visit=self._run.habits.learners_visit and not (in_backward or on_cpu),
            state_visits=trains and attached.get("optimizer") == Place.HOST,
            rounds=self._run.rounds_stochastically,
        )

    def _staying(self, state: State, weights: ComponentWeights | None) -> Keys:
        """What streamed blocks leave on the device."""
        if weights and weights.gathered_bytes:
            return weights.unsharded
        return Keys() if state.stream_trainable else self._requiring_grad

    def _synced(self) -> Keys:
        """Under a trainer's own DDP, what has learnt on the card in `train`."""
        if not self._run.under_ddp:
            return Keys()
        running = {name: state for name, state in self._train.items() if state.place in RUNNING}
        return self._weights.optimized(trainability_of(running))

    def _conditions(self, holder: ComponentInPhase, attached: Mapping[str, str]) -> Conditions:
        named = {name: place_of(self._plan, device) for name, device in attached.items()}
        train = self._train.get(holder.name, State())
        if holder.trains and train.base_learns and self._plan.shards(holder.name, train):
            named.pop("ema", None)  # An average must be beside its shard to be stepped.
        conditions = Conditions(optimizer=named.get("optimizer"), ema=named.get("ema"))
        if holder.place is not Place.ON_DEMAND:
            return conditions
        weights = self._weights.components[holder.name]
        learners = weights.among(self._requiring_grad)
        under_ddp = self._run.under_ddp and holder.state.sets_trainability
        own = self._own.get(holder.name, State())
        return conditions._replace(
            waits=holder.state.waits or Place.HOST,
            # A phase that does not place it leaves it on demand as `train` had it.
            trains=own.trains or (own.place is None and self._train[holder.name].trains),
            keeps_learners=keeps_learners(learners.base_bytes, weights.base_bytes, under_ddp),
        )

    def _groups(
        self, shared: SharedWeights, holder: ComponentInPhase, conditions: Conditions
    ) -> Iterator[GroupInPhase]:
        # A first parameter that waits in its checkpoint shows the card without being there.
        first = () if holder.is_cached else self._weights.components[holder.name].table.first
        place = self._place_of_shared(shared)
        for facts, weights in split(shared, place, first, self._learning, conditions):
            yield GroupInPhase(
                shared=shared,
                holder=holder,
                facts=facts,
                conditions=conditions,
                weights=weights,
                optimized=weights.among(self._learning.optimized),
                streamed=sum(weights.streamable_in(holder.streamed, holder.not_streamed)),
                on_disk=sum(weights.streamable_in(holder.on_disk, self._learning.optimized)),
            )

    def _place_of_shared(self, shared: SharedWeights) -> Place:
        """A holder that no phase has placed wants the weights to stay where they are."""
        place = place_of(self._plan, shared.place)
        trained = [self._train.get(name, State()).device for name in shared.holders]
        own = [self._own.get(name, State()).device for name in shared.holders]
        for devices in (trained, [new or old for new, old in zip(own, trained, strict=True)]):
            place = _one_place(place_of(self._plan, device or place) for device in devices)
        return place

    def _place_of_component(self, name: str, state: State) -> Place:
        if state.device is not None:
            return place_of(self._plan, state.device)
        own = [shared for shared in self._weights.by_holders if shared.holders == (name,)]
        return _one_place([Place.HOST, *(place_of(self._plan, shared.place) for shared in own)])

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
        streamed = self._streamed(name, state, weights) if place in RUNNING else {}
        return ComponentInPhase(
            name=name,
            role=self._model.roles.of(name),
            state=state,
            place=place,
            weights=weights,
            learners=learners,
            streamed=streamed,
            on_disk=self._on_disk(name, state, weights, list(streamed)),
            buffers=self._buffers(name, streamed, weights),
            keeps_blocks=self._keeps_blocks(name, streamed, weights),
            not_streamed=self._staying(state, weights),
            trains=learns and bool(state.training or own.learns or self._name == "train"),
            is_cached=name in self._cached,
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
        sizes = weights.streamable_in(range(weights.table.blocks), self._staying(state, weights))
        swapping = self._run.habits.swapping.get(name, Swapping())
        if swapping.blocks and len(swapping.blocks) == state.stream_blocks:
            return {index: sizes[index] for index in swapping.blocks}
        try:
            chosen = choose_blocks(name, state.stream_blocks, sizes)
        except PlanError as error:
            at = self._plan.setting_at(self._name, name, "stream_blocks")
            raise at.error(str(error)) from None
        return {index: sizes[index] for index in chosen}

    def _on_disk(
        self, name: str, state: State, weights: ComponentWeights | None, streamed: list[int]
    ) -> dict[int, int]:
        if weights is None or not (streamed and state.disk_blocks):
            return {}
        frozen = weights.streamable_in(streamed, self._requiring_grad)
        try:
            chosen = choose_disk_blocks(name, state.disk_blocks, frozen)
        except PlanError as error:
            raise self._plan.setting_at(self._name, name, "disk_blocks").error(str(error)) from None
        return {streamed[index]: frozen[index] for index in chosen}

    def _keeps_blocks(
        self, name: str, streamed: Mapping[int, int], weights: ComponentWeights | None
    ) -> bool:
        # No other trainer has a frozen weight both in RAM and on the card.
        if weights is None or not streamed or not self._run.habits.keeps_host_copies:
            return False
        if weights.gathered_bytes or name in self._cached:
            return False
        if not all(weights.blocks[block].is_unpacked for block in streamed):
            return False
        return keeps_first_blocks(name, updated(self._train, self._own))

    def _buffers(
        self, name: str, streamed: Mapping[int, int], weights: ComponentWeights | None
    ) -> int:
        if weights and weights.gathered_bytes:  # FSDP2 has its own, which `ShardedCall` counts.
            return 0
        swapping = self._run.habits.swapping.get(name, Swapping())
        if swapping.buffers is None or weights is None:
            return buffer_bytes(list(streamed.values()))
        size = sum(streamed.get(block, 0) for block in swapping.buffers)
        if swapping.leaves_scales:
            size += sum(weights.blocks[block].scale_bytes for block in streamed)
        return size
