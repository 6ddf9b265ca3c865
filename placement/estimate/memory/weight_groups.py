"""A table's rows, as `plan/residency.py` sees them."""

from __future__ import annotations

import functools
from typing import NamedTuple

from placement.estimate.memory.weights import Keys, SharedWeights, Weight, WeightSet
from placement.models.table import BUFFER
from placement.plan.residency import LARGEST_STATISTIC, Conditions, WeightGroup, residency_of
from placement.plan.state import Place


class LearningKeys(NamedTuple):
    """Which parameters learn, in one phase that is entered from `train`."""

    requiring_grad: Keys
    optimized: Keys
    """Those that have gradients and optimizer state, and so differ from their checkpoint."""
    synced: Keys


@functools.lru_cache(maxsize=256)
def split(
    shared: SharedWeights,
    place: Place,
    first: tuple[str, ...],
    learning: LearningKeys,
    conditions: Conditions,
) -> list[tuple[WeightGroup, WeightSet]]:
    """The weights that have the same residency, each with the facts about one of them."""
    members: dict[WeightGroup, list[Weight]] = {}
    for weight in shared.weights.weights:
        group = WeightGroup(
            place,
            learns=weight.key in learning.requiring_grad,
            is_adapter=weight.is_adapter,
            is_shared=len(shared.holders) > 1,
            is_first=weight.row.name in first,
            is_statistic=weight.row.kind == BUFFER and weight.nbytes <= LARGEST_STATISTIC,
            is_synced=weight.key in learning.synced,
            is_in_checkpoint=not (weight.is_adapter or weight.key in learning.optimized),
        )
        members.setdefault(group, []).append(weight)
    alike: dict[object, tuple[WeightGroup, list[Weight]]] = {}
    for group, weights in members.items():
        alike.setdefault(residency_of(group, conditions), (group, []))[1].extend(weights)
    if len(alike) == 1:  # The whole has remembered its totals already.
        return [(next(iter(members)), shared.weights)]
    return [(group, WeightSet(weights)) for group, weights in alike.values()]
