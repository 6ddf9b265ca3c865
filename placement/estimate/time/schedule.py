"""A step's schedule: each component's stretches in order, with the copies that they wait for.

This is a step in a steady state, so the optimizer has its state and each streamer knows its order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from placement.estimate.habits import Swapping, Travel
from placement.estimate.memory.layout import ComponentInPhase, GroupInPhase, PhaseLayout
from placement.estimate.memory.optimizers import as_stepped, cost_by_block, gathered_for_step
from placement.estimate.run import Run
from placement.estimate.time.clock import UNAWAITED, Copy, Pass, Task, Way
from placement.estimate.time.loads import Load, optimizer_step, total, unpacking_by_block
from placement.models.trace_settings import NO_BLOCK, Profile, Stretch
from placement.plan.state import Parallel, Place
from placement.plan.streaming import BUFFERS

# The CPU's time for a Placer's hooks, counted in operators. `benchmarks/hooks.py` measures them.
_BINDING, _WATCHING = 20, 0.3
"""For a streamed block in one direction, and for each of its operators."""
_PARKING = 9
"""For an offloaded activation, in one direction."""
_COPYING = 2
"""For one gradient, weight or tensor of the optimizer's state, in one direction."""
_GATHERING = 3
"""For one weight of a block that FSDP2 gathers. This one is assumed."""


class _BlockLearners(NamedTuple):
    """The weights of one block that learn, or those of no block."""

    step: Load
    tensors: int
    nbytes: int
    state: int
    """The bytes of their optimizer's state, if that lives in RAM."""
    state_tensors: int
    is_streamed: bool
    scattered: int
    """If they are sharded, the bytes of their whole gradients."""
    gathered: int
    """The bytes that their step needs whole."""


class ComponentSchedule:
    """The passes of one component in a step of a phase that trains.

    `visits` says that another's call sends it off the card, `offloaded` is the bytes of its
    activations that wait in RAM, and `is_pinned` is whether its copies count as pinned.
    """

    def __init__(
        self,
        run: Run,
        phase: PhaseLayout,
        component: ComponentInPhase,
        profile: Profile,
        *,
        visits: bool,
        offloaded: int,
        is_pinned: bool,
    ) -> None:
        self._run, self._phase, self._component, self._profile = run, phase, component, profile
        self._visits, self._offloaded, self._is_pinned = visits, offloaded, is_pinned
        self._swapping = run.habits.swapping.get(component.name, Swapping())
        self._groups = [group for group in phase.groups if group.holder is component]
        self._learners = list(self._find_learners())
        weights = component.weights
        self._unpacking = unpacking_by_block(weights, run.habits.unpacker) if weights else {}
        self._read = _read_by_block(component)
        self.streamed_uploads = 0
        """The bytes that its streamed blocks upload in the step."""
        self.passes = list(self._passes())

    def _find_learners(self) -> Iterator[tuple[int, _BlockLearners]]:
        phase, optimizer = self._phase, self._run.workload.optimizer
        for group in self._groups:
            for optimized, streamed in group.optimized_parts():
                costs = cost_by_block(optimizer, optimized, phase.rounds)
                for block, own in optimized.blocks.items():
                    is_away = block in streamed or phase.state_visits
                    in_parts = is_away or phase.steps_in_backward or block == NO_BLOCK
                    learners = _BlockLearners(
                        step=optimizer_step(
                            optimizer, as_stepped(optimizer, own), phase.rounds, in_parts
                        ),
                        tensors=len(own.weights),
                        nbytes=own.gradient_bytes,
                        state=costs[block].state if is_away else 0,
                        state_tensors=costs[block].tensors * len(own.weights) if is_away else 0,
                        is_streamed=block in streamed,
                        scattered=own.whole_bytes if own.gathered_bytes else 0,
                        gathered=gathered_for_step(optimizer, own),
                    )
                    yield block, learners

    def _passes(self) -> Iterator[Pass]:
        batches = self._run.workload.gradient_accumulation
        yield from self._batch(is_first=True, repeats=1)
        if batches > 1:
            yield from self._batch(is_first=False, repeats=batches - 1)
        if tasks := self._optimizer_tasks():
            yield Pass("optimizer", tasks)

    # A batch.

    def _batch(self, is_first: bool, repeats: int) -> Iterator[Pass]:
        name, (forward, backward) = self._component.name, self._profile
        if self._visits:
            yield Pass(f"{name} visits", self._visit(is_first), repeats)
        in_buffers = deque[int](maxlen=BUFFERS)
        if backward and (self._component.keeps_blocks or self._swapping.travel is Travel.RING):
            in_buffers += (block for block, _ in backward if block in self._component.streamed)
        for label, stretches in (("forward", forward), ("backward", backward)):
            if not stretches:
                continue
            tasks = [Task(self._load_of(stretch, label == "backward")) for stretch in stretches]
            fetched = self._fetch_blocks(tasks, stretches, in_buffers, label == "backward")
            self.streamed_uploads += repeats * fetched
            tasks.append(Task(Load()))  # For what comes down after the last stretch.
            self._offload(tasks, label == "backward")
            if label == "backward":
                self._move_gradients(tasks, is_first)
            yield Pass(label if backward else name, tasks, repeats)
        if backward and (copies := self._averaging()):
            yield Pass("averaging", [Task(Load(), copies)], repeats)

    def _load_of(self, stretch: Stretch, is_backward: bool) -> Load:
        is_recomputed = self._is_recomputed(stretch.block)
        load = Load.of(stretch.work, is_recomputed)
        if stretch.block not in self._unpacking:
            return load
        # What is in no block is all taken to be unpacked in the first stretch.
        in_forward, in_backward = self._unpacking[stretch.block]
        if not is_backward:
            return total([load, in_forward])
        return total([load, in_backward, in_forward] if is_recomputed else [load, in_backward])

    def _is_recomputed(self, block: int) -> bool:
        has_backward = bool(self._profile.backward)
        return self._run.workload.gradient_checkpointing and has_backward and block != NO_BLOCK

    def _fetch_blocks(
        self,
        tasks: list[Task],
        stretches: Sequence[Stretch],
        in_buffers: deque[int],
        is_backward: bool,
    ) -> int:
        """Start each streamed block's upload when the one before it begins. Return their bytes."""
        streamed, travel = self._component.streamed, self._swapping.travel
        if self._component.is_sharded:
            return self._gather_blocks(tasks, stretches)
        if travel is Travel.EXCHANGE:
            return self._exchange_blocks(tasks, stretches)
        is_pinned = self._is_pinned and not self._swapping.is_pageable
        fetched, previous = 0, None
        for index, (block, _) in enumerate(stretches):
            if block not in streamed:
                continue
            size, is_there = streamed[block], block in in_buffers
            if travel is Travel.BY_LAYER:  # Each use of a layer fetches it, and so waits for it.
                size *= 1 + (is_backward and self._is_recomputed(block))
                previous, is_there = None, False
            if is_there:
                in_buffers.remove(block)
            else:
                is_cached = self._component.is_cached and block not in self._component.on_disk
                copy = Copy(Way.UP, size, index, self._read.get(block, 0), is_pinned, is_cached)
                tasks[index if previous is None else previous].copies.append(copy)
                fetched += size
            hooks = _BINDING + _WATCHING * tasks[index].load.operators
            _add_launches(tasks[index], int(not is_there), hooks)
            in_buffers.append(block)
            previous = index
        return fetched

    def _gather_blocks(self, tasks: list[Task], stretches: Sequence[Stretch]) -> int:
        """FSDP2 gathers a block while the one before it runs. A shard in RAM goes up first."""
        blocks = self._component.weights.blocks if self._component.weights else {}
        fetched, previous = 0, None
        for index, (block, _) in enumerate(stretches):
            if block not in blocks or not blocks[block].gathered_bytes:
                continue
            copies = tasks[index if previous is None else previous].copies
            if shard := self._component.streamed.get(block, 0):
                copies.append(self._up(shard, index))
            gather = self._across(blocks[block].gathered_bytes, index)
            copies.append(gather._replace(follows=bool(shard)))
            _add_launches(tasks[index], 2, _GATHERING * len(blocks[block].weights))
            fetched, previous = fetched + shard, index
        return fetched

    def _exchange_blocks(self, tasks: list[Task], stretches: Sequence[Stretch]) -> int:
        """The last blocks of a pass are away. Each takes the place of an early one that is done."""
        blocks = [index for index, stretch in enumerate(stretches) if stretch.block != NO_BLOCK]
        sizes = list(self._component.streamed.values())[: len(blocks)]
        is_pinned = not self._swapping.is_pageable
        for done, due, size in zip(blocks, blocks[-len(sizes) :], sizes, strict=False):
            copy = Copy(Way.DOWN_THEN_UP, size, due, is_pinned=is_pinned)
            tasks[min(done + 1, due)].copies.append(copy)
        return sum(sizes)

    def _offload(self, tasks: list[Task], is_backward: bool) -> None:
        """Every stretch is taken to park an equal share, and to fetch it one stretch ahead."""
        if not self._offloaded:
            return
        count = len(tasks) - 1
        saved = sum(stretch.work.saved for stretch in self._profile.forward)
        shares = zip(_shares(self._offloaded, count), _shares(saved, count), strict=True)
        for index, (size, tensors) in enumerate(shares):
            _add_launches(tasks[index], tensors, _PARKING * tensors)
            if is_backward:
                tasks[max(index - 1, 0)].copies.append(self._up(size, index))
            else:
                tasks[index + 1].copies.append(self._down(size))

    def _move_gradients(self, tasks: list[Task], is_first: bool) -> None:
        """Those of a streamed block come down as it leaves. Or else it is stepped first."""
        stretches = {block: index for index, (block, _) in enumerate(self._profile.backward)}
        for block, learners in self._learners:
            if block == NO_BLOCK or block not in stretches:
                continue
            index = stretches[block]
            if learners.scattered:
                tasks[index + 1].copies += self._scatter(learners)
                continue
            if self._has_buckets(learners):
                tasks[index + 1].copies.append(self._all_reduce(learners.nbytes))
            task, up, down, copies = tasks[index], 0, 0, 0
            if learners.is_streamed:  # Its new weights, if not its gradients.
                down, copies = learners.nbytes, learners.tensors
            if self._phase.steps_in_backward:
                task.load = total([task.load, learners.step])
                up, down = learners.state, down + learners.state
                copies += 2 * learners.state_tensors
            elif learners.is_streamed and not is_first:  # This batch adds to the last one's.
                up, copies = learners.nbytes, 2 * copies
            _add_launches(task, copies, _COPYING * copies)
            if up and self._phase.steps_in_backward:
                task.copies.append(self._up(up, index + 1))
            elif up:
                tasks[max(index - 1, 0)].copies.append(self._up(up, index))
            if down:
                tasks[index + 1].copies.append(self._down(down))

    def _scatter(self, learners: _BlockLearners) -> list[Copy]:
        """The CPU waits while FSDP2 takes an offloaded block's share of the gradients down."""
        copies = [self._across(learners.scattered, UNAWAITED)]
        if learners.is_streamed:
            copies.append(Copy(Way.DOWN, learners.nbytes, is_pinned=False, follows=True))
        return copies

    def _has_buckets(self, learners: _BlockLearners) -> bool:
        """Whether DDP averages their gradients while backward goes on."""
        is_resident = self._component.place is Place.ACCELERATOR and not learners.is_streamed
        return is_resident and self._run.plan.across_ranks is Parallel.REPLICATE

    def _averaging(self) -> list[Copy]:
        """The other gradients are averaged after backward, with nothing beside that.

        So, in effect, are those of no block, since some are made last.
        """
        copies: list[Copy] = []
        for block, learners in self._learners if self._run.plan.across_ranks else ():
            if learners.scattered or (block != NO_BLOCK and self._has_buckets(learners)):
                continue
            size = learners.nbytes
            if learners.is_streamed:
                copies += [self._up(size, UNAWAITED), self._all_reduce(size), self._down(size)]
            else:
                copies.append(self._all_reduce(size))
        return [copy._replace(follows=True) for copy in copies]

    def _visit(self, is_first: bool) -> list[Task]:
        """Nothing runs while a visitor comes, or while what it has learnt leaves."""
        up = down = read = 0
        is_cached = self._component.is_cached and self._component.state.waits is not Place.RELEASED
        for group in self._groups:
            if not group.residency().visits:
                continue
            up += group.weights.nbytes - group.streamed
            if group.residency().weights is Place.RELEASED:
                in_file = group.weights.file_bytes_by_block
                read += in_file.total() - sum(in_file[block] for block in self._component.on_disk)
            elif is_cached:
                read += group.weights.nbytes - group.streamed
            size, state = self._visiting_learners(group)
            gradients = 0 if is_first else size
            up, down = up + state + gradients, down + size + state + gradients
        arrival = Task(Load(), [Copy(Way.UP, up, 0, read, self._is_pinned, is_cached)])
        return [arrival, Task(Load(), [self._down(down)])] if down else [arrival]

    def _visiting_learners(self, group: GroupInPhase) -> tuple[int, int]:
        """The bytes of those that are not streamed, and of the state that comes with them."""
        size = state = 0
        for optimized, streamed in group.optimized_parts():
            costs = cost_by_block(self._run.workload.optimizer, optimized, self._phase.rounds)
            for block in optimized.blocks.keys() - streamed:
                size += optimized.blocks[block].gradient_bytes
                state += 0 if self._phase.state_visits else costs[block].state
        return size, state

    # The optimizer's `step()`.

    def _optimizer_tasks(self) -> list[Task]:
        """What lives in RAM comes up while the block before it is stepped, and goes down after."""
        tasks: list[Task] = []
        on_cpu, leaving = [], 0
        for block, learners in self._learners:
            if self._phase.steps_in_backward and block != NO_BLOCK:
                continue
            if learners.is_streamed and not self._phase.learners_visit:
                on_cpu.append(learners.step)
                continue
            up, down, copies = learners.state, learners.state, 2 * learners.state_tensors
            if learners.is_streamed:  # Its weights and gradients go up, and its weights down.
                up, down = up + 2 * learners.nbytes, down + learners.nbytes
                copies += 3 * learners.tensors
            task = Task(learners.step, [self._down(leaving)] if leaving else [])
            _add_launches(task, copies, _COPYING * copies)
            if learners.scattered:
                task.copies += self._before_shards_step(learners, up, len(tasks))
            elif up:
                (tasks[-1] if tasks else task).copies.append(self._up(up, len(tasks)))
            tasks.append(task)
            leaving = down
        if leaving:
            tasks.append(Task(Load(), [self._down(leaving)]))
        if on_cpu:
            tasks.append(Task(Load(touched=total(on_cpu).touched), on_cpu=True))
        return tasks

    def _before_shards_step(self, learners: _BlockLearners, up: int, due: int) -> list[Copy]:
        """Nothing overlaps these. FSDP2 has left the gradients in RAM that is not pinned."""
        copies = [Copy(Way.UP, up, due, is_pinned=False)] if up else []
        if learners.gathered:
            copies.append(self._across(learners.gathered, due))
        return [copy._replace(follows=True) for copy in copies]

    def _across(self, whole: int, due: int) -> Copy:
        """An all-gather or a reduce-scatter, in which a rank passes on every share but one."""
        ranks = self._run.workload.processes
        return Copy(Way.ACROSS, whole * (ranks - 1) // ranks, due)

    def _all_reduce(self, nbytes: int) -> Copy:
        """A reduce-scatter, and then an all-gather."""
        return self._across(2 * nbytes, UNAWAITED)

    def _up(self, nbytes: int, due: int) -> Copy:
        return Copy(Way.UP, nbytes, due, is_pinned=self._is_pinned)

    def _down(self, nbytes: int) -> Copy:
        return Copy(Way.DOWN, nbytes, is_pinned=self._is_pinned)


def _add_launches(task: Task, copies: int, launches: float) -> None:
    load = task.load
    task.load = Load(load.operators + copies, load.launches + launches, *load[2:])


def _shares(whole: int, count: int) -> list[int]:
    return [(whole + index) // count for index in range(count)]


def _read_by_block(component: ComponentInPhase) -> Mapping[int, int]:
    """What each block reads from its file. A weight that is cast is read as the file has it."""
    blocks = component.streamed if component.is_cached else component.on_disk
    if component.weights is None or not blocks:
        return {}
    in_file = component.weights.file_bytes_by_block
    if component.learners:
        in_file = in_file - component.learners.file_bytes_by_block
    return {block: in_file[block] for block in blocks}
