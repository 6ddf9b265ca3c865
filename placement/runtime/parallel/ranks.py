"""Joining the launcher's ranks: a process group of our own, and a card for each of them."""

from __future__ import annotations

import os
import socket
import uuid
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from placement.errors import StateError
from placement.runtime.libraries import torch_parallel, wrappers
from placement.runtime.parallel.roll_call import RollCall

Meet = Callable[[str, Any], list[Any]]
"""As `Ranks.meet`."""

_joined: weakref.WeakKeyDictionary[Any, Ranks] = weakref.WeakKeyDictionary()
"""By the default group. Making a group is itself a collective, so it is done once."""


def launched() -> tuple[int, int | None]:
    """How many ranks the launcher has started, and how many on this machine, if it says."""
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if wrappers.process_group_is_active():
        size = dist.get_world_size()
    return size, int(os.environ.get("LOCAL_WORLD_SIZE") or 0) or None


def can_join() -> bool:
    has_address = {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return launched()[0] > 1 and (wrappers.process_group_is_active() or has_address)


def join(device: str) -> Ranks:
    """Every rank must call this. `device` is the plan's."""
    if not can_join():
        raise StateError(
            f"WORLD_SIZE is {launched()[0]}, but RANK, MASTER_ADDR or MASTER_PORT is not set. "
            "Start the script with torchrun or accelerate launch."
        )
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    kind = None if accelerator is None or device == "cpu" else accelerator.type
    if not dist.is_initialized():
        on_cards = dist.Backend.default_device_backend_map.get(kind or "cpu", "gloo")
        dist.init_process_group("gloo" if on_cards == "gloo" else f"cpu:gloo,{kind}:{on_cards}")
    if dist.group.WORLD not in _joined:
        _joined[dist.group.WORLD] = Ranks(takes_a_card=kind is not None and ":" not in device)
    return joined()


def joined() -> Ranks:
    return _joined[dist.group.WORLD]


class Ranks:
    """This process among the others.

    Our collectives have a `group` of their own, so that none is ever paired with one of the
    script's. It also takes tensors that are in RAM. Under torch's fake backend there are no others
    to meet, and one rank runs as if there were.
    """

    def __init__(self, takes_a_card: bool) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.per_machine = launched()[1]
        """On the machine that has most."""
        self.group: Any = dist.group.WORLD
        self._roll_call: RollCall | None = None
        self._turns: dict[tuple[int, str], int] = {}
        if dist.get_backend() == "fake":
            return
        timeout = torch_parallel.timeout_of(self.group)
        self.group = dist.new_group(backend=_with_gloo(dist.get_backend_config()), timeout=timeout)
        hosts, nonce = self._introduce()
        own_host = hosts[self.rank]
        self._local_rank = int(os.environ.get("LOCAL_RANK") or hosts[: self.rank].count(own_host))
        if takes_a_card:
            _take_card(self._local_rank)
        # A launcher that starts the ranks again keeps its store.
        self._store = torch_parallel.store_under(f"placement/{nonce}")
        gloo_store = torch_parallel.store_under(f"placement/{nonce}/gloo")
        torch_parallel.give_gloo_one_worker(self.group, gloo_store)
        groups = weakref.WeakSet([self.group, dist.group.WORLD])
        self._roll_call = RollCall(
            self._store,
            self.rank,
            self.size,
            lambda: sum(map(torch_parallel.collectives_started, groups)),
            timeout.total_seconds(),
        )
        self._roll_call.open()
        dist.all_reduce(torch.zeros(1, device="cpu"), group=self.group)
        here = self.per_machine or hosts.count(own_host)
        self.per_machine = max(self.meet("join the others", here))

    def _introduce(self) -> tuple[list[str], str]:
        """Each rank's host, and a word that is new with this run."""
        found: list[Any] = [None] * self.size
        dist.all_gather_object(found, (socket.gethostname(), uuid.uuid4().hex), group=self.group)
        return [host for host, _ in found], found[0][1]

    def meet(self, action: str, fact: Any = None) -> list[Any]:
        """Wait until every rank is about to do this, and return the `fact` that each brought.

        Raises:
            StateError: A rank is about to do something else, or will never come.
        """
        return self._roll_call.meet(action, fact) if self._roll_call else [fact]

    def broadcast(self, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
        """Give these rank 0's values. One that is in RAM goes by way of the card."""
        for tensor in tensors:
            values = tensor.to(device).contiguous()
            dist.broadcast(values, 0, group=self.group)
            if self.rank and values is not tensor:
                tensor.copy_(values)

    def write_once(self, name: str, write: Callable[[], object]) -> None:
        """Write what every replica would write alike, one rank of a machine at a time.

        A rank that finds another there first waits for it instead. A machine's first rank never
        leaves it at that, as libraries and scripts let only that one write. None needs to come.
        """
        if self._roll_call is None:
            write()
            return
        moment = (self._roll_call.meetings, name)
        turn = self._turns[moment] = self._turns.get(moment, 0) + 1
        key = f"once/{socket.gethostname()}/{moment}/{turn}"
        first = int(self._store.compare_set(key, "", str(self.rank)))
        if first == self.rank:
            outcome = "badly"
            try:
                write()
                outcome = "well"
            finally:
                self._store.set(f"{key}/done", outcome)
            return
        self._roll_call.wait_for(first, f"{key}/done", f"see {name} written")
        if self._local_rank == 0:
            write()
        elif self._store.get(f"{key}/done") != b"well":
            raise StateError(f"{name}: rank {first} was to write it, and has failed.")


def _with_gloo(backends: str) -> str:
    """`backends` is as in `cuda:nccl`."""
    return backends if "cpu:" in backends else f"cpu:gloo,{backends}"


def _take_card(local_rank: int) -> None:
    """A script that has chosen another card than the first keeps it."""
    if torch.accelerator.current_device_index() == 0:
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
