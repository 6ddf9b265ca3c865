"""The switches of a plan that `fit` flips where a step is then faster."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from placement.estimate.result import Result
from placement.plan.config import PlanConfig
from placement.plan.state import Place
from placement.search.levers import Change, Lever
from placement.version import installed


def stepping_on_cpu(plan: PlanConfig) -> Iterator[Lever]:
    """It is faster over a slow link, and spares the card the visit of those blocks."""
    # Older releases of bitsandbytes cannot step on the host.
    needs_card = plan.workload.optimizer == "adamw8bit" and installed("bitsandbytes") < (0, 50)
    is_decided = plan.written_state("train", "optimizer").step_on_cpu is not None
    if not (needs_card or is_decided):
        data = {"phases": {"train": {"optimizer": {"step_on_cpu": True}}}}
        yield Lever([Change("Step the streamed blocks on the CPU", data)])


def undoing_the_preset(plan: PlanConfig, start: Result) -> Iterator[Lever]:
    """A shipped preset saves memory for a small card. What the user wrote stands."""
    if not start["budget"]:  # It is then not known what room there is.
        return

    def undoing(what: str, data: Mapping[str, Any]) -> Lever:
        return Lever([Change(what, data)], undoes_preset=True)

    workload, optimizer = plan.workload, plan.written_state("train", "optimizer")
    is_the_presets = plan.is_shipped(plan.position("workload", "gradient_checkpointing"))
    if workload.gradient_checkpointing and workload.apply and is_the_presets:
        what = "Turn gradient checkpointing off, which is faster"
        yield undoing(what, {"workload": {"gradient_checkpointing": False}})
    is_the_presets = plan.is_shipped(plan.setting_at("train", "optimizer", "device"))
    if optimizer.place is Place.HOST and is_the_presets:
        what = "Keep the optimizer's state on the device, which is faster"
        yield undoing(what, {"phases": {"train": {"optimizer": {"device": None}}}})
    for name, component in start["phases"]["train"]["components"].items():
        is_the_presets = plan.is_shipped(plan.setting_at("train", name, "disk_blocks"))
        if component["disk_blocks"] and is_the_presets:
            state = {"disk_blocks": 0, "waits": Place.RELEASED}
            what = f"Take the streamed blocks of {name} off the disk, as far as the RAM allows"
            yield undoing(what, {"phases": {"train": {name: state}}})
