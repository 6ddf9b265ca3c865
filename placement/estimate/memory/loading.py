"""The phase `load`: the worst moments while another trainer reads and prepares its weights."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection

import attrs

from placement.estimate.habits import Form, Held
from placement.estimate.memory.allowance import allowance
from placement.estimate.memory.layout import ComponentInPhase, PhaseLayout
from placement.estimate.memory.swapped import pinned_beyond_weights, spread_of_choice
from placement.estimate.memory.tally import PhaseMemory
from placement.estimate.memory.weights import ComponentWeights, WeightSet
from placement.estimate.result import Memory
from placement.estimate.run import Run
from placement.plan.state import Place, State


def loading_phase(run: Run, train: PhaseLayout) -> tuple[PhaseLayout, PhaseMemory] | None:
    """`None` if the habits say nothing of loading, or a size is not known."""
    moments = run.habits.loading
    if not moments or any(each.weights is None for each in train.components.values()):
        return None
    fullest = max(moments, key=lambda moment: _bytes(run, train, moment.on_card).total())
    on_card = _bytes(run, train, fullest.on_card)
    in_ram = max((_bytes(run, train, moment.in_ram) for moment in moments), key=Counter.total)
    in_ram += pinned_beyond_weights(run, "load", train.components)
    in_ram = Counter({label: size * run.ranks_in_ram for label, size in in_ram.items()})
    memory = Memory(
        weights=on_card.total(),
        gradients=0,
        optimizer=0,
        activations=0,
        peak=on_card.total(),
        allowance=allowance(sum(spread_of_choice(run, each) for each in train.components.values())),
        host=in_ram.total(),
    )
    usage = {Place.ACCELERATOR: on_card, Place.HOST: in_ram}
    loaded = [name for key, _ in fullest.on_card for name in _addressed(run, key)]
    return _layout(train, loaded), PhaseMemory(memory, usage, [])


def _addressed(run: Run, key: str) -> list[str]:
    return run.model.roles.addressed(key, run.model.tables)


def _bytes(run: Run, train: PhaseLayout, held: Held) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for key, form in held:
        for name in _addressed(run, key):
            component = train.components[name]
            if component.weights is None:
                continue
            size = _size(run, component, component.weights, form)
            is_larger = size > component.weights.nbytes
            sizes[f"{name} as it is loaded" if is_larger else f"{name} weights"] += size
    return sizes


def _size(run: Run, component: ComponentInPhase, weights: ComponentWeights, form: Form) -> int:
    if form is Form.QUANTIZED:
        return weights.base_bytes
    if form is Form.FP8:
        return sum(weight.numel for weight in weights.weights if not weight.is_adapter)
    swapping = run.habits.swapping.get(component.name)
    swapped = swapping.blocks if swapping and swapping.blocks else ()
    if form is Form.AS_IN_TRAINING:
        return weights.nbytes - sum(weights.by_block[block] for block in swapped)
    itemsize = 4 if form is Form.FP32 else weights.base_itemsize
    size = _widened(weights, itemsize)
    if form is Form.WHOLE_LESS_SWAPPED:
        size -= sum(_widened(weights.blocks[block], itemsize) for block in swapped)
    return size


@functools.lru_cache(maxsize=256)
def _widened(weights: WeightSet, itemsize: int) -> int:
    base = [weight for weight in weights.weights if not weight.is_adapter]
    return sum(weight.numel * max(weight.itemsize, itemsize) for weight in base)


def _layout(train: PhaseLayout, loaded: Collection[str]) -> PhaseLayout:
    components = {}
    for name, component in train.components.items():
        place = Place.ACCELERATOR if name in loaded else Place.HOST
        state = State(place=place, training=False)
        components[name] = attrs.evolve(
            component, state=state, place=place, learners=None, streamed={}, trains=False
        )
    return attrs.evolve(train, name="load", components=components, groups=[], attached={})
