"""What one step of the optimizer costs: its arithmetic, and the bytes that a Placer moves for it.

This is a step in a steady state, so the optimizer has its state and each streamer knows its order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import attrs

from placement.estimate.memory.calls import Call, PhaseCalls, is_controlnet
from placement.estimate.memory.layout import ComponentInPhase, PhaseLayout
from placement.estimate.memory.learners import Learners
from placement.estimate.memory.other_code import own_trace
from placement.estimate.result import Cost
from placement.estimate.run import Run
from placement.models.trace_settings import NotTraced
from placement.plan.state import Place
from placement.plan.streaming import BUFFERS


@attrs.frozen
class _Traffic:
    """Bytes to the device, from it, and from the disk."""

    up: int = 0
    down: int = 0
    read: int = 0

    def __add__(self, other: _Traffic) -> _Traffic:
        return _Traffic(self.up + other.up, self.down + other.down, self.read + other.read)


def cost_of_step(run: Run, train: PhaseLayout) -> Cost:
    """The phase's memory must have been added up, since its traces have the arithmetic too."""
    cost = Cost(flops=None, upload_bytes=None, download_bytes=None, disk_bytes=None)
    step = _Step(run, train)
    if not step.calls.is_training:
        return cost
    # What cannot be traced has no peak either, and the note on that gives the reason.
    with contextlib.suppress(NotTraced):
        traffic = _Traffic() if run.plan.device == Place.HOST else step.traffic()
        cost["upload_bytes"], cost["download_bytes"] = traffic.up, traffic.down
        cost["disk_bytes"] = traffic.read
    with contextlib.suppress(NotTraced):
        cost["flops"] = step.flops()
    return cost


class _Step:
    """Adds up one step of a phase that trains. Of denoisers that take turns, the costliest runs."""

    def __init__(self, run: Run, phase: PhaseLayout) -> None:
        self._run, self._phase = run, phase
        self._batches = run.workload.gradient_accumulation
        self.calls = PhaseCalls(run, phase)
        self._visitors = {each.name for each in self.calls.running if phase.takes_turns(each)}

    def flops(self) -> int:
        """The optimizer multiplies no matrices, so it adds nothing."""
        self.calls.check_known(self.calls.running)
        calls = self.calls.training(self.calls.running)
        always = sum(map(self._flops_of, (*calls.frozen, *calls.texts)))
        turn = max(map(self._flops_of, calls.denoisers), default=0)
        return self._batches * (always + turn)

    def _flops_of(self, call: Call) -> int:
        counted = self._run.model.profile(call.component.name, call.settings, call.sizes)
        if counted is None:
            raise NotTraced(f"the arithmetic of {call.component.name!r} is not known")
        return sum(s.work.products + s.work.attention for each in counted for s in each)

    def traffic(self) -> _Traffic:
        always, turns = _Traffic(), [_Traffic()]
        for component in self.calls.running:
            own = sum(self._moved_for(component), _Traffic())
            if self.calls.is_stepped(component):
                turns.append(own)
            else:
                always += own
        return always + max(turns, key=lambda turn: turn.up + turn.down + turn.read)

    def _moved_for(self, component: ComponentInPhase) -> Iterator[_Traffic]:
        state = component.state
        has_backward = component.learns or self.calls.is_stepped(component)
        # A visitor leaves only when another is called.
        visits = component.name in self._visitors and len(self._visitors) > 1
        has_state = component.learns and self._phase.state_visits
        if component.weights is None and (state.stream_blocks or visits or has_state):
            raise NotTraced(f"the size of {component.name!r} is not known")
        yield _Traffic(up=streamed_uploads(self._run, self._phase, component))
        yield _Traffic(read=_disk_reads(self._run, self._phase, component))
        if state.offload_activations and has_backward:
            parked = self._batches * self._offloaded(component)
            yield _Traffic(parked, parked)
        for group in self._phase.groups:
            if group.holder is not component:
                continue
            is_visiting = visits and group.residency().visits
            if is_visiting:  # It comes for each batch. What is frozen never comes down.
                yield _Traffic(up=self._batches * (group.weights.nbytes - group.streamed))
            if is_visiting and group.residency().weights is Place.RELEASED:
                in_file = group.weights.file_bytes_by_block
                visiting = in_file.total() - sum(in_file[block] for block in component.on_disk)
                yield _Traffic(read=self._batches * visiting)
            for optimized, blocks in group.optimized_parts():
                learners = Learners(optimized, blocks, self._run.workload.optimizer, self._phase)
                yield self._for_learners(learners)
                if is_visiting:
                    yield self._for_visiting_learners(learners)

    def _offloaded(self, component: ComponentInPhase) -> int:
        calls = self.calls.training(self.calls.running)
        for call in (*calls.texts, *calls.denoisers):
            if call.component is component:
                trace = own_trace(self._run, call)
                trace = trace or self._run.model.trace(component.name, call.settings, call.sizes)
                return trace.offloaded.host
        raise NotTraced(f"the activations of {component.name!r} are not traced by themselves")

    def _for_learners(self, learners: Learners) -> _Traffic:
        state = learners.state(learners.resident) if self._phase.state_visits else 0
        streamed = learners.size(learners.streamed)
        if self._phase.steps_in_backward:
            # Their gradients never leave, and their new weights come down.
            state += learners.state(learners.streamed)
            return _Traffic(state, state + streamed)
        # Each batch's gradients come down, and go up again for the next batch to add to.
        return _Traffic(state + (self._batches - 1) * streamed, state + self._batches * streamed)

    def _for_visiting_learners(self, learners: Learners) -> _Traffic:
        size = learners.size(learners.resident)
        state = 0 if self._phase.state_visits else learners.state(learners.resident)
        gradients = (self._batches - 1) * size
        return _Traffic(
            self._batches * state + gradients, self._batches * (size + state) + gradients
        )


def streamed_uploads(run: Run, phase: PhaseLayout, component: ComponentInPhase) -> int:
    """What its streamed blocks upload: for a step of the optimizer, or else for one call."""
    return _for_all_passes(run, phase, component, component.streamed)


def _disk_reads(run: Run, phase: PhaseLayout, component: ComponentInPhase) -> int:
    """The same for what those on disk read. A weight that is cast is read as its file has it."""
    if component.weights is None or not component.on_disk:
        return 0
    in_file = component.weights.file_bytes_by_block
    if component.learners:
        in_file = in_file - component.learners.file_bytes_by_block
    return _for_all_passes(run, phase, component, {n: in_file[n] for n in component.on_disk})


def _for_all_passes(
    run: Run, phase: PhaseLayout, component: ComponentInPhase, sizes: Mapping[int, int]
) -> int:
    """`sizes` has the bytes that some of its streamed blocks take each time that they come."""
    calls, once = PhaseCalls(run, phase), sum(sizes.values())
    if not calls.is_training or component.weights is None:
        return once
    batches = run.workload.gradient_accumulation
    if not (component.learns or calls.is_stepped(component)):
        return batches * once
    order, geometry = list(component.streamed), component.weights.table.geometry
    if geometry.cell != geometry.scale or is_controlnet(component):
        # A UNet does not call its blocks in their order, so its last are taken to be the smallest.
        order.sort(key=lambda block: sizes.get(block, 0), reverse=True)
    # The last blocks of the forward are still in their buffers when backward begins.
    return batches * (once + sum(sizes.get(block, 0) for block in order[:-BUFFERS]))
