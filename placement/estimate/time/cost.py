"""What one step of the optimizer costs: its work, the bytes that move, and its time on a card."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable

import attrs

from placement.estimate.cards import Card
from placement.estimate.memory.calls import Call, PhaseCalls, is_controlnet
from placement.estimate.memory.layout import ComponentInPhase, PhaseLayout
from placement.estimate.memory.other_code import own_trace
from placement.estimate.result import Cost, Range, Timeline
from placement.estimate.run import Run
from placement.estimate.time.clock import FITTED, HIGH, LOW, Clock, Constants, Pass, Way
from placement.estimate.time.loads import total
from placement.estimate.time.schedule import ComponentSchedule
from placement.models.trace_settings import NO_BLOCK, NotTraced, Profile, Stretch, Work
from placement.plan.state import Place


class Step:
    """One step of a phase. Of denoisers that take turns, the costliest runs.

    The phase's memory must have been added up, since its traces have the work too. What cannot be
    traced has no peak either, and the note on that gives the reason.
    """

    def __init__(self, run: Run, phase: PhaseLayout, is_pinned: bool = True) -> None:
        """`is_pinned` is whether most of what the phase has in RAM can be."""
        self._run, self._phase, self._is_pinned = run, phase, is_pinned
        self._calls = PhaseCalls(run, phase)
        self._visitors = {each.name for each in self._calls.running if phase.takes_turns(each)}
        self._knows_work = self._knows_bytes = self._calls.is_training
        self.streamed_uploads = {c.name: sum(c.streamed.values()) for c in self._calls.running}
        """What each component's streamed blocks upload: in a step, or else in one call."""
        self.passes = self._schedule() if self._calls.is_training else []

    def _schedule(self) -> list[Pass]:
        calls = self._traced_calls()
        always: list[Pass] = []
        turns: list[list[Pass]] = [[]]
        for component in self._calls.running:
            schedule = self._schedule_of(component, calls.get(component.name))
            self.streamed_uploads[component.name] = schedule.streamed_uploads
            in_fp32 = _is_in_fp32(calls.get(component.name))
            passes = [each._replace(in_fp32=in_fp32) for each in schedule.passes]
            if self._calls.is_stepped(component):
                turns.append(passes)
            else:
                always += passes
        if len(turns) > 2:
            turns.sort(key=lambda turn: (_traffic(turn).total(), len(turn)))
        return sorted([*always, *turns[-1]], key=lambda each: each.name == "optimizer")

    def _traced_calls(self) -> dict[str, Call]:
        try:
            self._calls.check_known(self._calls.running)
            frozen, texts, denoisers = self._calls.training(self._calls.running)
        except NotTraced:
            self._knows_work = False
            return {}
        return {call.component.name: call for call in (*frozen, *texts, *denoisers)}

    def _schedule_of(self, component: ComponentInPhase, call: Call | None) -> ComponentSchedule:
        has_backward = component.learns or self._calls.is_stepped(component)
        # A visitor leaves only when another is called.
        visits = component.name in self._visitors and len(self._visitors) > 1
        has_state = component.learns and self._phase.state_visits
        if component.weights is None and (component.state.stream_blocks or visits or has_state):
            self._knows_bytes = False
        profile = call and self._run.model.profile(component.name, call.settings, call.sizes)
        if call and profile is None:
            self._knows_work = False
        if profile is None or component.role == "vae" or is_controlnet(component):
            profile = _in_order(component, has_backward, profile)
        offloads = component.state.offload_activations and has_backward
        return ComponentSchedule(
            self._run,
            self._phase,
            component,
            profile,
            visits=visits,
            offloaded=self._offloaded(call) if offloads else 0,
            is_pinned=self._is_pinned,
        )

    def _offloaded(self, call: Call | None) -> int:
        try:
            if call is not None:
                name, model = call.component.name, self._run.model
                trace = own_trace(self._run, call) or model.trace(name, call.settings, call.sizes)
                return trace.offloaded.host
        except NotTraced:
            pass
        self._knows_bytes = False
        return 0

    def cost(
        self, card: Card | None, constants: Constants = FITTED
    ) -> tuple[Cost, Timeline | None]:
        """The time is known only for a card."""
        cost = Cost(
            flops=None,
            operators=None,
            upload_bytes=None,
            download_bytes=None,
            disk_bytes=None,
            communication_bytes=None,
            seconds=None,
            hours=None,
            bound_by=None,
        )
        on_cpu = self._run.plan.device == Place.HOST
        if self._knows_bytes or (on_cpu and self._calls.is_training):
            traffic = _traffic(self.passes)
            moved = Counter[str]() if on_cpu else traffic
            cost["upload_bytes"], cost["download_bytes"] = moved["up"], moved["down"]
            cost["disk_bytes"] = moved["read"]
            if all(component.weights for component in self._calls.running):
                cost["communication_bytes"] = traffic["across"]
        if self._knows_work:
            loads = [(each.repeats, total(t.load for t in each.tasks)) for each in self.passes]
            cost["flops"] = sum(n * (load.products + load.attention) for n, load in loads)
            cost["operators"] = sum(n * load.operators for n, load in loads)
        if card is None or on_cpu or not (self._knows_work and self._knows_bytes):
            return cost, None
        clock = Clock(card, constants)
        if self._run.plan.across_ranks:
            clock = Clock(card, constants, self._run.workload.processes, self._run.ranks_in_ram)
        for each in self.passes:
            clock.play(each)
        cost["seconds"], cost["bound_by"] = _around(clock.seconds), clock.bound_by
        if steps := self._run.workload.steps:
            others = [self._seconds_at(side, card) for side in self._run.habits.smaller_sides]
            mean = statistics.mean([clock.seconds, *(each or clock.seconds for each in others)])
            cost["hours"] = _around(steps * mean / 3600)
        return cost, clock.timeline

    def _seconds_at(self, side: int, card: Card) -> float | None:
        if side >= max(self._run.workload.resolution or (0,)):  # The user has set a smaller one.
            return None
        workload = attrs.evolve(self._run.workload, resolution=(side, side), steps=None)
        step = Step(attrs.evolve(self._run, workload=workload), self._phase, self._is_pinned)
        seconds = step.cost(card)[0]["seconds"]
        return seconds["expected"] if seconds else None


def _around(expected: float) -> Range:
    return Range(low=LOW * expected, expected=expected, high=HIGH * expected)


def _is_in_fp32(call: Call | None) -> bool:
    """A VAE is all convolutions, for which torch uses tensor cores even in fp32."""
    if call is None or call.component.role == "vae":
        return False
    return not (call.settings.half or call.settings.autocast)


def _in_order(component: ComponentInPhase, has_backward: bool, traced: Profile | None) -> Profile:
    """For a call whose blocks were not watched: they run as they are defined, and take no time.

    A ControlNet's work is in the profile of its UNet.
    """
    blocks = range(component.weights.table.blocks if component.weights else 0)
    idle = tuple(Stretch(block, Work()) for block in (NO_BLOCK, *blocks))
    forward = idle[1:] + traced.forward if traced else idle
    return Profile(forward, (idle[0], *idle[:0:-1]) if has_backward else ())


def _traffic(passes: Iterable[Pass]) -> Counter[str]:
    moved: Counter[str] = Counter()
    for _, tasks, repeats, _ in passes:
        for copy in (copy for task in tasks for copy in task.copies):
            if copy.way is Way.ACROSS:
                moved["across"] += repeats * copy.nbytes
                continue
            moved["up"] += repeats * copy.nbytes * (copy.way is not Way.DOWN)
            moved["down"] += repeats * copy.nbytes * (copy.way is not Way.UP)
            moved["read"] += repeats * copy.read * (not copy.is_cached)
    return moved
