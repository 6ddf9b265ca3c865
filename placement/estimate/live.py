"""The dry run for live modules, whose tensors are measured instead of looked up."""

from __future__ import annotations

from collections.abc import Collection

import torch

from placement.estimate.catalog import Model, is_gpu
from placement.estimate.memory import Result, estimate
from placement.estimate.tracing.describe import describe_live
from placement.policy.plan import Plan
from placement.runtime.modules.inventory import Inventory


def estimate_live(
    plan: Plan, inventory: Inventory, device: torch.device, unprepared: Collection[str]
) -> Result:
    """`unprepared` components are still to get their LoRA and casts, as the workload says."""
    tables = {
        name: describe_live(inventory, component, measured=name not in unprepared)
        for name, component in inventory.components.items()
    }
    return estimate(plan, Model(tables, gpu=is_gpu(device.type)))
