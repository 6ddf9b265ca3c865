"""What a reader must know of an estimate for several ranks, and what of it is only arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from placement.estimate.memory.allowance import NCCL
from placement.estimate.memory.layout import PhaseLayout
from placement.estimate.run import PLACER, Run
from placement.plan.state import Parallel
from placement.units import format_size

MEASURED_RANKS = (2, 4, 8)
"""Those for which `benchmarks/ranks.py` compares the peaks."""


def notes_on_ranks(run: Run, layouts: Mapping[str, PhaseLayout]) -> Iterator[str]:
    way, ranks, together = run.plan.across_ranks, run.workload.processes, run.ranks_in_ram
    if run.under_ddp and run.habits is PLACER:
        yield (
            "These figures are for a trainer that wraps its own DDP. With `parallel: auto`, the "
            "Placer replicates or shards the model, and the ranks share their frozen weights."
        )
    if way is None:
        return
    yield (
        f"The figures are for one rank's card, and for the RAM of one machine with {together} of "
        f"the {ranks} ranks."
    )
    components = layouts["train"].components.values()
    if sharded := ", ".join(each.name for each in components if each.is_sharded):
        yield f"Under `parallel: shard`, each rank holds 1/{ranks} of the blocks of {sharded}."
    elif way is Parallel.REPLICATE:
        yield "Under `parallel: replicate`, each rank runs the whole model on batches of its own."
    if cached := ", ".join(each.name for each in components if each.is_cached):
        yield (
            f"A machine's ranks read the frozen weights of {cached} from their checkpoints, so its "
            "RAM has one copy, in the system's cache."
        )
    assumed = f"NCCL's buffers ({format_size(NCCL)} of the allowance) and the time of communication"
    yield f"NCCL has not been run, so {assumed} rest on arithmetic alone."
    if ranks not in MEASURED_RANKS:
        yield f"So do the peaks for {ranks} ranks. They have been checked for 2, 4 and 8."
