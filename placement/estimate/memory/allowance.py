"""What a card needs beyond a phase's peak: CUDA's own memory, and the gaps in torch's allocator.

The shares below are fitted to the smallest capacities at which full-size runs succeed under the
real allocator, which `benchmarks/allowance.py` measures. The context and the workspace are not.
"""

from __future__ import annotations

from placement.models.trace_settings import Sizes, Usage
from placement.units import GIB, MIB

CONTEXT = 512 * MIB
"""For the CUDA context and the kernels that it loads, which no counter of torch's shows."""
WORKSPACE = 256 * MIB
"""For cuDNN's convolutions, which take a slower way if there is less."""
NCCL = 512 * MIB
"""For NCCL's own buffers under `parallel`, which no counter of torch's shows. It is assumed."""

_LEAST_GAPS = 512 * MIB
_SMALL, _SMALL_SEGMENT = MIB, 2 * MIB
_MEDIUM, _MEDIUM_SEGMENT = 10 * MIB, 20 * MIB


def allowance(gaps: int, has_collectives: bool = False) -> int:
    return CONTEXT + WORKSPACE + NCCL * has_collectives + _LEAST_GAPS + gaps


def gap_beside(nbytes: int) -> int:
    """What the allocator reserves and cannot use, for each lasting tensor of this size.

    It packs small and medium tensors into segments of a fixed size, and rounds up a large one.
    """
    if nbytes >= _MEDIUM:
        return -nbytes % _SMALL_SEGMENT
    segment = _SMALL_SEGMENT if nbytes <= _SMALL else _MEDIUM_SEGMENT
    return segment % nbytes // (segment // nbytes) if nbytes else 0


def least_gaps_among_gradients(staying: int) -> int:
    """Gradients are cut out of memory that activations have freed, and leave its ends unused."""
    return staying * 14 // 100


def gaps_beside_streamed_gradients(staying: int) -> int:
    """Gradients that stay are cut out of memory that streamed ones have freed, and split it."""
    return min(staying // 5, 2 * GIB)


def gaps_beside_visiting_state(in_flight: int) -> int:
    """Each block's state comes up in one piece, for which backward's small leavings are no use."""
    return in_flight // 4


def gaps_beside_collectives(largest_block: int) -> int:
    """FSDP2 gathers on a stream of its own, whose freed memory no activation can use."""
    return largest_block


def gaps_in_vae(usage: Usage, sizes: Sizes) -> int:
    """Its maps change size from level to level. A clip's last frames are kept in between them."""
    return usage.peak * (40 if sizes.frames > 1 else 20) // 100


def gaps_in_one_block(usage: Usage) -> int:
    """Where every saved input leaves the card at once, nothing lasting splits what is freed."""
    return usage.peak * 15 // 100


def gaps_in_network(usage: Usage, learning_bytes: int) -> int:
    """What comes and goes leaves far more gaps than what is kept for backward, and they overlap.

    Gradients and autocast's copies of what learns are left out, as `gap_beside` counts them.
    """
    passing = max(0, usage.peak - usage.held - learning_bytes)
    return max(passing * 35, usage.held * 4) // 100
