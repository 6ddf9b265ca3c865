"""The dry run's result. These are the keys of `placement plan --json`, so they are public.

Sizes are bytes, and what is not known is `None`.
"""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple, NotRequired, TypedDict

from placement.units import GIB

_PYTHON = GIB
"""For Python and the libraries. `benchmarks/startup.py` measures them."""
_SYSTEM = GIB
"""The least that is left to the system and to loading data."""
LEAST_ALLOWANCE = _PYTHON + _SYSTEM


class ComponentResult(TypedDict):
    """One component in one phase. A state that is `None` stays as it is."""

    device: str | None
    training: bool | None
    trainable: str | list[str] | None
    parameters: int | None
    trainable_parameters: int | None
    weight_bytes: int | None
    stream_blocks: int
    disk_blocks: int
    blocks: int | None
    stream_saved_bytes: int | None
    stream_bytes_per_step: int | None
    offload_activations: bool
    stream_trainable: bool
    reasons: NotRequired[dict[str, str]]
    """Only in `train`: the rule, or the line of the file, behind each state."""


class Memory(TypedDict):
    weights: int | None
    gradients: int | None
    optimizer: int | None
    activations: int | None
    peak: int | None
    allowance: int | None
    host: int | None


class Excess(TypedDict):
    """By how much a phase is over the `device` or the `host` budget, and what is largest there."""

    budget: str
    by: int
    largest: str
    largest_bytes: int


class Range(TypedDict):
    low: float
    expected: float
    high: float


class Cost(TypedDict):
    """One step of the optimizer, with all its batches, in one process."""

    flops: int | None
    operators: int | None
    """Those of torch that give the card work, with the optimizer's and the copies."""
    upload_bytes: int | None
    """From the host to the device."""
    download_bytes: int | None
    disk_bytes: int | None
    """What is read from checkpoints. The system's cache may serve some of it."""
    communication_bytes: int | None
    """What a rank sends to the others under `parallel`. It receives as many."""
    seconds: Range | None
    """Only for a card."""
    hours: Range | None
    """For the whole run, if its steps are known too."""
    bound_by: str | None
    """What is busy longest: `compute`, `launches`, `link`, `disk`, `cpu`, `cache` or `network`."""


class CardResult(TypedDict):
    """One entry of `placement cards --json`. Speeds are FLOPs or bytes a second."""

    name: str
    memory: int
    flops: int
    bandwidth: int
    link_speed: int
    disk_speed: int
    peer_speed: int
    """To another card of the same machine."""
    network_speed: int


class Timeline(NamedTuple):
    """What the page draws of a step, in seconds. A pass that repeats is there once."""

    passes: list[tuple[str, int, float, float]]
    """Each one's name, repeats, start and end."""
    lanes: dict[str, list[tuple[float, float]]]
    """When the `disk`, the link (`up`, `down`), the card (`compute`) and the `cpu` work.

    Several ranks also have the system's `cache` and the `network`.
    """


class PhaseResult(TypedDict):
    components: dict[str, ComponentResult]
    attached: dict[str, str]
    memory: Memory
    fits: bool | None
    over: list[Excess]
    step_in_backward: bool
    step_on_cpu: bool
    cost: NotRequired[Cost]
    """Only in `train`."""


class FamilyResult(TypedDict):
    """One entry of `placement models --json`."""

    parameters: dict[str, int]
    """By component."""
    presets: list[str]
    hub_ids: list[str]


class TensorResult(TypedDict):
    name: str
    shape: list[int]
    bytes: int


class Result(TypedDict):
    description: str | None
    model: str | None
    device: str
    parallel: str | None
    """`replicate` or `shard`. The figures are then for one rank's card and one machine's RAM."""
    workload: dict[str, Any]
    """The fields of `workloads.FullWorkload`."""
    phases: dict[str, PhaseResult]
    largest_tensors: list[TensorResult]
    notes: list[str]
    budget: int | None
    host_budget: int | None
    host_allowance: int | None
    """The part of `host_budget` that is kept for Python and the system."""
    card: CardResult | None
    fits: bool | None
    timeline: NotRequired[Timeline]
    """This one key is not public. See `public`."""


def public(result: Result) -> dict[str, Any]:
    return {key: value for key, value in result.items() if key != "timeline"}


class JobLine(TypedDict):
    """One setting to change in a trainer's job."""

    key: str
    """Its keys and list indices, joined by dots."""
    value: object
    text: str
    """The two as the file's format has them."""
    at: str | None
    """The file and line that set it now, if any does."""
    why: str
    changes_results: bool


class QuantizedChoice(TypedDict):
    """Other lines that fit too. They quantise the denoiser, and a step is much faster."""

    lines: list[JobLine]
    upload_bytes: int
    speedup: float


class JobResult(TypedDict):
    """`job` in `placement fit --json`: how far a job gets with what its own trainer can do."""

    trainer: str
    fits: bool | None
    needs: int | None
    host_needs: int | None
    upload_bytes: int | None
    lines: list[JobLine]
    caching_flags: list[str]
    """A sentence for each flag that a separate caching script must be given."""
    quantised: QuantizedChoice | None
    smaller: list[dict[str, Any]]
    """If it does not fit: the keys of each largest workload that would."""
    overridden: list[str]
    """The keys of the plan that the answer takes from elsewhere than the job's file."""


def device_need(memory: Memory) -> int | None:
    """The card that a phase needs: its peak, and the allowance on top."""
    if memory["peak"] is None or memory["allowance"] is None:
        return None
    return memory["peak"] + memory["allowance"]


def host_allowance(ram: int, ranks: int = 1) -> int:
    """What the system, and the Python of each of these ranks, keep of this much RAM."""
    least = LEAST_ALLOWANCE
    share = min(ram // 8, least + ram // 16)  # The two meet at 32 GiB.
    kept = max(least, share) + (ranks - 1) * _PYTHON
    return min(kept, ram // 2)  # A tiny budget still holds a tiny model.


def host_need(host: int, ranks: int = 1) -> int:
    """The least RAM that leaves this many bytes beside its `host_allowance`."""
    sizes = range(2 * host)
    return bisect.bisect_left(sizes, host, key=lambda ram: ram - host_allowance(ram, ranks))


def largest_needs(result: Result) -> tuple[int, int]:
    """The card and the RAM that the phases are known to need, with their allowances."""
    memories = [phase["memory"] for phase in result["phases"].values()]
    device = max(device_need(memory) or 0 for memory in memories)
    ranks = result["workload"]["processes_per_machine"] if result["parallel"] else 1
    return device, host_need(max(memory["host"] or 0 for memory in memories), ranks)
