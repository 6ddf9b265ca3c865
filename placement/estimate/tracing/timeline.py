"""From what a recorder saw to the bytes and the work that a call takes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import attrs

from placement.estimate.tracing.recorder import Lifetime, Recorder
from placement.estimate.tracing.work import CountedStretch, profile_of
from placement.models.trace_settings import Trace, Usage


@attrs.frozen
class Timeline:
    """The storages of one call, as they live with and without activation offload."""

    resident: Sequence[Lifetime]
    offloaded: Sequence[Lifetime]
    saved: Sequence[Lifetime]
    """What activation offload has on the host."""
    turn: int | None
    """The tick between forward and backward, if there is a backward."""
    reads_values: bool
    stretches: Sequence[CountedStretch]

    @classmethod
    def of(cls, recorder: Recorder, turn: int | None) -> Timeline:
        """Take a copy, since the recorder goes on to see the call's results die."""
        ends = {lifetime: lifetime.died for lifetime in recorder.lifetimes}
        returned = [saved.returned for saved in recorder.saved if saved.returned]
        offloaded = [attrs.evolve(lifetime) for lifetime in (*recorder.lifetimes, *returned)]
        for saved in recorder.saved:
            last_read = saved.returned.died if saved.returned else 0
            ends[saved.original] = max(ends[saved.original], saved.released, last_read)
        resident = [attrs.evolve(lifetime, died=end) for lifetime, end in ends.items()]
        originals = [saved.original for saved in recorder.saved]
        stretches = recorder.work.stretches
        return cls(resident, offloaded, originals, turn, recorder.reads_values, stretches)

    def held(self, lifetimes: Sequence[Lifetime]) -> list[Lifetime]:
        """Those that are alive between forward and backward."""
        if self.turn is None:
            return []
        return [lifetime for lifetime in lifetimes if lifetime.born < self.turn < lifetime.died]

    def summary(self) -> Trace:
        resident = Usage(_peak(self.resident), _total(self.held(self.resident)))
        offloaded = Usage(
            _peak(self.offloaded), _total(self.held(self.offloaded)), _total(self.saved)
        )
        return Trace(resident, offloaded, self.reads_values, profile_of(self.stretches))


def _total(lifetimes: Sequence[Lifetime]) -> int:
    return sum(lifetime.nbytes for lifetime in lifetimes)


def _peak(lifetimes: Sequence[Lifetime]) -> int:
    births = [(lifetime.born, lifetime.nbytes) for lifetime in lifetimes]
    deaths = [(lifetime.died, -lifetime.nbytes) for lifetime in lifetimes]
    return max(itertools.accumulate(change for _, change in sorted(births + deaths)), default=0)
