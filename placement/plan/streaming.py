"""Which weights of a component only visit the device. The dry run and the Placer share this."""

from __future__ import annotations

from collections.abc import Sequence

from placement.errors import PlanError
from placement.plan.roles import ATTACHED
from placement.plan.state import RUNNING, Place, State, States
from placement.units import GIB, MIB, format_size, power_of_two

BUFFERS = 2
"""How many blocks are on the device at once: the one that runs, and the one that comes next."""
STAGES = 2
"""How many blocks from the disk are in RAM at once: one that goes up, and one that is read."""
_LARGEST_CHUNK = 16 * MIB


def choose_blocks(name: str, count: int, sizes: Sequence[int]) -> list[int]:
    """Pick `count` of the blocks, given the bytes that each could stream.

    They are spread evenly, so that the resident blocks between them hide the uploads.
    """
    if not sizes:
        raise PlanError(
            f"{name!r} has no repeated blocks, so {count} cannot be streamed. Remove "
            "stream_blocks, and park the whole component in phases that do not need it."
        )
    usable = [index for index, size in enumerate(sizes) if size]
    if not usable:
        raise PlanError(
            f"{name!r} cannot stream {count} blocks: the weights of all {len(sizes)} learn. "
            "Add `stream_trainable: true` to stream those too, or remove stream_blocks."
        )
    if count > len(usable):
        raise PlanError(
            f"{name!r} cannot stream {count} blocks: it has {len(usable)} that can stream. "
            f"Set stream_blocks to {len(usable)} or less."
        )
    return _spread(count, usable)


def choose_disk_blocks(name: str, count: int, sizes: Sequence[int]) -> list[int]:
    """Pick `count` of the streamed blocks, given the frozen bytes of each."""
    usable = [index for index, size in enumerate(sizes) if size]
    if count > len(usable):
        raise PlanError(
            f"{name!r} cannot keep {count} blocks on disk: {len(usable)} of its streamed blocks "
            "have frozen weights, and what learns is in no checkpoint. Lower disk_blocks."
        )
    return _spread(count, usable)


def _spread(count: int, among: Sequence[int]) -> list[int]:
    return [among[(2 * i + 1) * len(among) // (2 * count)] for i in range(count)]


def stage_sizes(nbytes: int) -> list[int]:
    """The pinned chunks that a block from the disk is read into. Each is a power of two."""
    size = min(power_of_two(nbytes), _LARGEST_CHUNK)
    return [size] * -(-nbytes // size)


def staging_bytes(on_disk: Sequence[int]) -> int:
    """The RAM through which blocks of these sizes pass on their way from the disk."""
    return STAGES * sum(stage_sizes(max(on_disk, default=0)))


def buffer_bytes(streamed: Sequence[int]) -> int:
    """The device memory through which blocks of these sizes pass."""
    return min(BUFFERS, len(streamed)) * max(streamed, default=0)


def keeps_first_blocks(name: str, states: States) -> bool:
    """Whether the blocks that end a backward may stay in their buffers for the next forward.

    Only a component that has the card to itself keeps them, so that no other call loses memory.
    Its streamed weights must also be ordinary ones of 16 bits or more, which no state tells.
    """
    own = states.get(name, State())
    if own.place is not Place.ACCELERATOR or own.stream_trainable or own.disk_blocks:
        return False
    for other, state in states.items():
        is_running = any(each.place in RUNNING for each in state.elements or [state])
        if is_running and other != name and other not in ATTACHED:
            return False
    return bool(own.stream_blocks)


def activations_in_flight(offloaded_bytes: int) -> int:
    """How much of a forward's offloaded activations may be on their way, in either direction."""
    return min(offloaded_bytes // 16, GIB)


def saves_nothing(name: str, streamed: Sequence[int]) -> str | None:
    """A warning, if streaming these blocks takes as much memory as it frees."""
    if not streamed or sum(streamed) > buffer_bytes(streamed):
        return None
    return (
        f"Streaming {len(streamed)} of the blocks of {name!r} saves nothing: they hold "
        f"{format_size(sum(streamed))} and pass through {format_size(buffer_bytes(streamed))} of "
        "buffers. Stream more, or none."
    )
