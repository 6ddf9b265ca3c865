"""One attempt of the search: a choice of levers, with its plan and its dry run."""

from __future__ import annotations

import math
from collections.abc import Mapping

import attrs

from placement.estimate.result import Cost, Result, device_need, largest_needs
from placement.plan.config import PlanConfig
from placement.search.levers import Change, Choice
from placement.units import GIB, MIB

DESKTOP = GIB // 2
"""What is left free on the card for a desktop, if a higher count of streamed blocks gives it."""

Excesses = Mapping[tuple[str, str], int]
"""The bytes by which a phase is over the `device` or the `host` budget, where it is."""


@attrs.frozen
class Fit:
    """Some levers pulled, the plan that results, and its dry run."""

    plan: PlanConfig
    result: Result
    choice: Choice = attrs.field(factory=dict)

    @property
    def changes(self) -> list[Change]:
        return [lever.steps[step] for lever, step in self.choice.items()]

    @property
    def fits(self) -> bool:
        return bool(self.result["fits"])

    @property
    def is_known(self) -> bool:
        return not any(None in phase["memory"].values() for phase in self.result["phases"].values())

    @property
    def is_lossy(self) -> bool:
        return not all(lever.is_free for lever in self.choice)

    @property
    def upload_bytes(self) -> int:
        return self.cost["upload_bytes"] or 0

    @property
    def seconds(self) -> float:
        """What a step is expected to take. If that is not known, it counts as the slowest."""
        return self.cost["seconds"]["expected"] if self.cost["seconds"] else math.inf

    @property
    def cost(self) -> Cost:
        return self.result["phases"]["train"]["cost"]

    @property
    def host_in_train(self) -> int:
        return self.result["phases"]["train"]["memory"]["host"] or 0

    @property
    def needs(self) -> tuple[int, int]:
        """The smallest card and RAM that it fits, rounded up to how sizes are printed."""
        device, host = largest_needs(self.result)
        return _round_up(device), _round_up(host)

    def excess(self, budget: str, spare: int = 0) -> int:
        """The bytes by which the phases, taken together, are over one budget."""
        return sum(by for (_, side), by in self.excesses(spare).items() if side == budget)

    def excesses(self, spare: int = 0) -> Excesses:
        """`spare` bytes of the card are to stay free. A desktop's are never spent on speed."""
        is_undone = any(lever.undoes_preset for lever in self.choice)
        found, card = {}, self.result["budget"]
        for name, phase in self.result["phases"].items():
            for over in phase["over"]:
                found[name, over["budget"]] = over["by"]
            free = DESKTOP if is_undone and name == "train" else spare
            need = (device_need(phase["memory"]) or 0) + free
            if card and need > card:
                found[name, "device"] = need - card
        return found


def _round_up(size: int) -> int:
    unit = GIB / 100 if size >= GIB else MIB / 10
    return math.ceil(math.ceil(size / unit) * unit)
