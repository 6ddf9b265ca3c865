"""The ranks say what they are about to do together, before a collective can hang or mismatch.

A collective does not know what it is for. If one rank samples while another trains, the two either
wait for ever or exchange the wrong bytes. So each stretch of collectives begins with a meeting in
torch's key-value store, where waiting costs the card nothing and can be given up.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

from placement.errors import StateError, first_line
from placement.log import logger

_BEAT = 1.0
"""In seconds, as are the next: how often a rank shows that it is alive."""
_SILENT_AFTER = 30.0
_BLOCKED_AFTER = 10.0
_NO_STORE = "the launcher's store, which is on rank 0's machine, has stopped answering"


class _Pulse(NamedTuple):
    """What a rank's thread publishes, whatever the script is doing."""

    beat: int = 0
    collectives: int = 0
    """How many it has started."""
    end: str | None = None
    """How its process ended, as the rest of a sentence."""
    process: tuple[int, float] = (0, 0.0)
    """Its id, and when it began."""

    @property
    def runs_here(self) -> bool:
        """A rank that holds the GIL for long has no beat, but its own machine can see it live."""
        try:
            found = psutil.Process(self.process[0])
            return bool(found.create_time() == self.process[1] and found.status() != "zombie")
        except psutil.Error:
            return False


class RollCall:
    """One rank's side of the meetings, and the thread that publishes its pulse.

    `count_collectives` counts those of every group that all the ranks are in. A rank that is alive
    and has started none of its own is waited for up to `patience` seconds.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        count_collectives: Callable[[], int],
        patience: float,
    ) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._count_collectives, self._patience = count_collectives, patience
        self.meetings = 0
        self._beats = 0
        self._process = (os.getpid(), psutil.Process().create_time())
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._pulse, name="placement pulse", daemon=True)

    def open(self) -> None:
        """Every rank must have done this before any of them meets."""
        for parity in (0, 1):
            self._store.set(f"{parity}/{self._rank}", json.dumps([0, "", None]))
        self._publish()
        self._thread.start()
        atexit.register(self._at_exit)

    def meet(self, action: str, fact: Any = None) -> list[Any]:
        """Wait until every rank is about to do this, and return the `fact` that each brought."""
        self.meetings += 1
        # No rank can be more than one meeting ahead, so two keys for each are enough.
        keys = [f"{self.meetings % 2}/{rank}" for rank in range(self._size)]
        answers: list[Any] = []

        def absent() -> list[int]:
            answers[:] = map(json.loads, self._store.multi_get(keys))
            return [rank for rank, answer in enumerate(answers) if answer[0] < self.meetings]

        with self._naming_a_lost_store(action):
            self._store.set(keys[self._rank], json.dumps([self.meetings, action, fact]))
            self._wait(absent, action)
        by_action: dict[str, list[int]] = {}
        for rank, (_, wanted, _) in enumerate(answers):
            by_action.setdefault(wanted, []).append(rank)
        if len(by_action) > 1:
            parts = [f"{_named(ranks)} to {wanted}" for wanted, ranks in by_action.items()]
            raise StateError(
                f"the ranks are out of step: {'; '.join(parts)}. Every rank must run the same "
                "plan, and take the same steps. Under `shard`, each must also enter every phase, "
                "make every call of a sharded model, and call its save_pretrained."
            )
        return [fact for _, _, fact in answers]

    def wait_for(self, rank: int, key: str, action: str) -> None:
        """Wait until that rank has set this key of the store."""
        with self._naming_a_lost_store(action):
            self._wait(lambda: [] if self._store.check([key]) else [rank], action)

    @contextlib.contextmanager
    def _naming_a_lost_store(self, action: str) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise StateError(f"rank {self._rank} cannot {action}: {_NO_STORE}.") from error

    def _wait(self, find_absent: Callable[[], list[int]], action: str) -> None:
        started = checked = time.monotonic()
        since: dict[tuple[int, object], float] = {}
        while absent := find_absent():
            now = time.monotonic()
            if now - checked > _BEAT:
                checked = now
                cause = self._why_hopeless(absent, since, now)
                if now - started > self._patience:
                    cause = cause or f"{_named(absent)} still away after {self._patience:.0f} s"
                if cause and find_absent():  # It may have come, and then ended.
                    raise StateError(f"rank {self._rank} is waiting to {action}, but {cause}.")
            time.sleep(min(0.05, (now - started) / 8))

    def _why_hopeless(
        self, absent: Collection[int], since: dict[tuple[int, object], float], now: float
    ) -> str | None:
        """`since` keeps when each rank was first seen with a beat, or a count of collectives."""
        own = self._count_collectives()
        for rank, pulse in self._pulses(absent).items():
            silent = now - since.setdefault((rank, ("beat", pulse.beat)), now)
            blocked = now - since.setdefault((rank, pulse.collectives), now)
            if pulse.end:
                return f"rank {rank} {pulse.end}"
            if silent > _SILENT_AFTER and not pulse.runs_here:
                return f"rank {rank} has stopped answering. It may have been killed"
            if pulse.collectives > own and blocked > _BLOCKED_AFTER:
                return (
                    f"rank {rank} has skipped that, and waits in a collective such as a barrier. "
                    "Have every rank do the same here"
                )
        return None

    # The pulse.

    def _pulses(self, ranks: Collection[int]) -> dict[int, _Pulse]:
        found = self._store.multi_get([f"pulse/{rank}" for rank in ranks])
        return {rank: _Pulse(*json.loads(text)) for rank, text in zip(ranks, found, strict=True)}

    def _publish(self, end: str | None = None) -> None:
        self._beats += 1
        pulse = _Pulse(self._beats, 0 if end else self._count_collectives(), end, self._process)
        self._store.set(f"pulse/{self._rank}", json.dumps(pulse))

    def _pulse(self) -> None:
        with contextlib.suppress(RuntimeError):  # The store or the group is gone.
            while not self._stopping.wait(_BEAT) and dist.is_initialized():
                self._publish()

    def _at_exit(self) -> None:
        self._stopping.set()
        self._thread.join(_BEAT)
        error = getattr(sys, "last_value", None)
        end = "has ended its script"
        if error is not None:
            end = f"has failed with {type(error).__name__}: {first_line(error).rstrip('.')}"
        if _is_of_a_collective(error) and (cause := self._who_broke_the_collective()):
            logger.error("rank %d ends, since %s.", self._rank, cause)
            end = f"has ended, since {cause}"
        with contextlib.suppress(RuntimeError):
            self._publish(end)

    def _who_broke_the_collective(self) -> str | None:
        """torch's error has an address at most."""
        others = [rank for rank in range(self._size) if rank != self._rank]
        try:
            before = self._pulses(others)
            for _ in range(3):  # The others may be asking the same, and must see this one alive.
                self._publish()
                time.sleep(_BEAT)
            after = self._pulses(others)
        except RuntimeError:
            return _NO_STORE
        for rank in others:
            if after[rank] == before[rank]:
                return f"rank {rank} {after[rank].end or 'has stopped answering'}"
        return None


def _is_of_a_collective(error: BaseException | None) -> bool:
    is_gloos = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return is_gloos or isinstance(error, dist.DistError)


def _named(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} is"
    return f"ranks {', '.join(map(str, ranks))} are"
