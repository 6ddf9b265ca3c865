"""Playing a step's schedule on a card, with the constants that turn counts into seconds.

The first three are fitted to times that others have published, by `benchmarks/step_times.py`.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from placement.estimate.cards import Card
from placement.estimate.result import Timeline
from placement.estimate.time.loads import Load


class Constants(NamedTuple):
    operator_seconds: float = 24e-6
    """What the CPU takes for one of a model's operators, with Python and autograd around it."""
    product_share: float = 0.69
    """The share of its rating that a card reaches in products of matrices."""
    attention_flops: float = 680e12
    """Fused attention takes a second more than that for this many FLOPs, on any card.

    Its kernels do not keep up with faster tensor cores. The bytes that operators touch move at the
    full bandwidth.
    """
    pageable_speed: float = 10e9
    """The most bytes a second that go from or to RAM that is not pinned."""
    cpu_bandwidth: float = 25e9
    """The bytes a second that an optimizer's operators touch on the CPU. Ranks share them."""
    cache_speed: float = 5e9
    """The bytes a second that a rank copies from the system's cache of files to pinned RAM."""
    hop_seconds: float = 10e-6
    """What a collective takes for each rank of its ring, however small it is."""


FITTED = Constants()
LOW, HIGH = 0.7, 1.6
"""The ends of the range, as multiples of the expected time."""


class Way(enum.Enum):
    UP = enum.auto()
    DOWN = enum.auto()
    """The card first waits for the download before this one, whose memory is then freed."""
    DOWN_THEN_UP = enum.auto()
    """As many bytes leave to make room, on the same stream."""
    ACROSS = enum.auto()
    """A collective, in which each rank sends as many bytes to the next one in a ring."""


UNAWAITED = -1
"""In place of a task's index, for a collective that only the end of its pass waits for."""


class Copy(NamedTuple):
    way: Way
    nbytes: int
    due: int = 0
    """For an upload or a collective, the index of the task that waits for it."""
    read: int = 0
    """The bytes that must first come from the disk."""
    is_pinned: bool = True
    is_cached: bool = False
    """Whether what is `read` comes from the system's cache instead."""
    follows: bool = False
    """Whether it starts only when the task's copy before it has ended."""


@attrs.define
class Task:
    """A stretch of work, and the copies that are started just before it."""

    load: Load
    copies: list[Copy] = attrs.field(factory=list)
    on_cpu: bool = False


class Pass(NamedTuple):
    """Tasks that begin with nothing under way, and end when all their copies have."""

    name: str
    tasks: Sequence[Task]
    repeats: int = 1
    in_fp32: bool = False
    """Whether its products are, which no tensor core then multiplies."""


class Clock:
    """Follows a step's passes in turn. Each resource is free again at a moment of its own.

    The CPU launches ahead of the card, so a task ends when both have done their part. A pass that
    repeats is played once. It is the clock of one of the `ranks`, which all keep the same pace.
    """

    def __init__(
        self, card: Card, constants: Constants = FITTED, ranks: int = 1, per_machine: int = 1
    ) -> None:
        self._card, self._constants = card, constants
        self._ranks, self._per_machine = ranks, per_machine
        self.seconds = 0.0
        self.busy: defaultdict[str, float] = defaultdict(float)
        """The seconds for which each resource works."""
        self.timeline = Timeline(passes=[], lanes=defaultdict(list))
        self._free: defaultdict[str, float] = defaultdict(float)
        self._stages = [0.0, 0.0]
        """When the last two blocks from the disk had gone up, and left their buffers in RAM."""
        self._repeats, self._flops = 1, card.flops

    @property
    def bound_by(self) -> str:
        busy = self.busy | {"link": max(self.busy["up"], self.busy["down"])}
        bounds = ("compute", "launches", "link", "disk", "cpu", "cache", "network")
        return max(bounds, key=lambda bound: busy[bound])

    def play(self, one: Pass) -> None:
        start = max(self._free.values(), default=0.0)
        self._free, self._repeats = defaultdict(lambda: start), one.repeats
        self._flops = self._card.fp32_flops if one.in_fp32 else self._card.flops
        arrivals: dict[int, float] = {}
        for index, task in enumerate(one.tasks):
            ended = start
            for copy in task.copies:
                earliest = ended if copy.follows else start
                if copy.way is Way.DOWN:
                    ended = self._download(copy, earliest)
                    continue
                move = self._communicate if copy.way is Way.ACROSS else self._upload
                ended = move(copy, earliest)
                arrivals[copy.due] = max(ended, arrivals.get(copy.due, start))
            self._run(task, arrivals.get(index, start))
        end = max(self._free.values(), default=start)
        self.seconds += one.repeats * (end - start)
        self.timeline.passes.append((one.name, one.repeats, start, end))

    def _run(self, task: Task, arrival: float) -> None:
        card, constants, load, free = self._card, self._constants, task.load, self._free
        if task.on_cpu:
            seconds = self._per_machine * load.touched / constants.cpu_bandwidth
            free["launches"] = self._use("cpu", max(free.values(), default=arrival), seconds)
            return
        computing = (load.products + load.attention) / (constants.product_share * self._flops)
        computing += load.attention / constants.attention_flops + load.touched / card.bandwidth
        launching = load.launches * constants.operator_seconds
        self.busy["launches"] += self._repeats * launching
        first_launch = free["launches"]
        free["launches"] += launching
        self._use("compute", max(arrival, first_launch, free["launches"] - computing), computing)

    def _communicate(self, copy: Copy, earliest: float) -> float:
        """A ring is as fast as its slowest hop."""
        speed = self._card.ring_speed(self._ranks, self._per_machine)
        seconds = copy.nbytes / speed + (self._ranks - 1) * self._constants.hop_seconds
        start = max(earliest, self._free["compute"], self._free["launches"])
        return self._use("network", start, seconds)

    def _upload(self, copy: Copy, earliest: float) -> float:
        """Return when it has arrived."""
        free = self._free
        if copy.read:  # The reader is one block ahead, and the CPU waits for it.
            source, speed = "disk", self._card.disk
            if copy.is_cached:
                source, speed = "cache", self._constants.cache_speed
            was_read = self._use(source, self._stages[0], copy.read / speed)
            free["launches"] = max(free["launches"], was_read)
        start = max(earliest, free["compute"], free["launches"], free["up"])
        if copy.way is Way.DOWN_THEN_UP:
            start = self._use("down", start, self._copying(copy))
            self.busy["up"] += self._repeats * self._copying(copy)
        end = self._use("up", start, self._copying(copy))
        if copy.read:
            self._stages = [self._stages[1], end]
        if copy.way is Way.UP and not copy.is_pinned:
            free["launches"] = end
        return end

    def _download(self, copy: Copy, earliest: float) -> float:
        free = self._free
        free["compute"] = max(free["compute"], free["down"])
        start = max(earliest, free["compute"], free["launches"])
        end = self._use("down", start, self._copying(copy))
        if not copy.is_pinned:
            free["launches"] = end
        return end

    def _copying(self, copy: Copy) -> float:
        link = self._card.link
        return copy.nbytes / (link if copy.is_pinned else min(link, self._constants.pageable_speed))

    def _use(self, resource: str, earliest: float, seconds: float) -> float:
        """Have a resource work as soon as it can. Return when it is done."""
        start = max(earliest, self._free[resource])
        end = self._free[resource] = start + seconds
        self.busy[resource] += self._repeats * seconds
        self.timeline.lanes[resource].append((start, end))
        return end
