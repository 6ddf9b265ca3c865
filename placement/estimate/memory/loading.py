"""The start of a run under a trainer that brings its weights to the card and then quantises."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import attrs

from placement.estimate.memory.allowance import allowance
from placement.estimate.memory.layout import PhaseLayout
from placement.estimate.memory.tally import PhaseMemory
from placement.estimate.memory.weights import ComponentWeights
from placement.estimate.result import Memory
from placement.estimate.run import Run
from placement.plan.state import Place, State


def loading_phase(run: Run, train: PhaseLayout) -> tuple[PhaseLayout, PhaseMemory] | None:
    """`None` if nothing is quantised, as the other phases then take more."""
    loaded = {}
    for name in run.habits.loads:
        if (component := train.components.get(name)) and component.weights:
            loaded[name] = component.weights
    if not any(weight.itemsize == 1 for own in loaded.values() for weight in own.weights):
        return None
    held: Counter[str] = Counter()
    moments = []
    for name, weights in loaded.items():
        if name in run.habits.quantizes_on_card:
            moments.append(held + Counter({f"{name} before it is quantised": _whole(weights)}))
        held[f"{name} weights"] = weights.base_bytes
    on_card = max([*moments, held], key=Counter.total)
    # What is quantised in RAM is read from a mapped file, so only the result takes memory there.
    on_host = [name for name in loaded if name not in run.habits.quantizes_on_card]
    in_ram = Counter({f"{name} weights": held[f"{name} weights"] for name in on_host})
    memory = Memory(
        weights=on_card.total(),
        gradients=0,
        optimizer=0,
        activations=0,
        peak=on_card.total(),
        allowance=allowance(0),
        host=in_ram.total(),
    )
    usage = {Place.ACCELERATOR: on_card, Place.HOST: in_ram}
    return _layout(train, run.habits.loads), PhaseMemory(memory, usage, [])


def _whole(weights: ComponentWeights) -> int:
    base = [weight for weight in weights.weights if not weight.is_adapter]
    return sum(weight.numel * max(weight.itemsize, weights.base_itemsize) for weight in base)


def _layout(train: PhaseLayout, loaded: Collection[str]) -> PhaseLayout:
    components = {}
    for name, component in train.components.items():
        place = Place.ACCELERATOR if name in loaded else Place.HOST
        state = State(place=place, training=False)
        components[name] = attrs.evolve(
            component, state=state, place=place, learners=None, streamed={}, trains=False
        )
    return attrs.evolve(train, name="load", components=components, groups=[], attached={})
