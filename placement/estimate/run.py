"""What a dry run is of."""

from __future__ import annotations

import attrs

from placement.estimate.catalog import Model
from placement.estimate.habits import Habits
from placement.estimate.workloads import FullWorkload
from placement.plan.config import PlanConfig
from placement.plan.parallel import ranks_per_machine

PLACER = Habits()


@attrs.frozen
class Run:
    """One training run: a plan for a model, carried out by a trainer with these habits."""

    plan: PlanConfig
    model: Model
    workload: FullWorkload
    habits: Habits

    @property
    def rounds_stochastically(self) -> bool:
        return self.habits.rounds_stochastically and self.plan.stochastic_rounding is not False

    @property
    def under_ddp(self) -> bool:
        """Whether the trainer wraps a DDP of its own."""
        return self.workload.processes > 1 and self.plan.across_ranks is None

    @property
    def ranks_in_ram(self) -> int:
        """How many ranks the host's figures are for."""
        if self.plan.across_ranks:
            return ranks_per_machine(self.plan)
        return self.workload.processes if self.habits.ranks_share_ram else 1
