"""What runs in a phase, and the memory that it takes beyond weights and optimizer state."""

from __future__ import annotations

import functools
from collections.abc import Collection

import attrs

from placement.estimate.memory import allowance, other_code
from placement.estimate.memory.calls import CACHING, Call, PhaseCalls, is_controlnet, with_role
from placement.estimate.memory.layout import ComponentInPhase, PhaseLayout
from placement.estimate.memory.learning_call import LearningCall
from placement.estimate.memory.sharded_call import ShardedCall
from placement.estimate.run import Run
from placement.models.trace_settings import NotTraced, Sizes, TraceSettings, Usage
from placement.plan.quantization import FP8
from placement.plan.roles import DENOISERS
from placement.plan.state import RUNNING, Place
from placement.plan.streaming import activations_in_flight


def visitor_sets(phase: PhaseLayout, idle: Collection[str]) -> list[frozenset[str]]:
    """The on-demand components that are on the device together, at one time or another."""
    running = [c for c in phase.components.values() if c.place in RUNNING]
    visitors = [c for c in running if c.place == Place.ON_DEMAND and c.name not in idle]
    staying = {c.name for c in visitors if not phase.takes_turns(c)}
    if any(component.trains for component in running):
        # These feed a denoiser, and stay for their backward. Denoisers are taken to take turns.
        feeding = [c for c in visitors if c.role not in DENOISERS]
        staying |= {c.name for c in feeding if c.learns or c.state.training}
    return list(dict.fromkeys(frozenset({c.name, *staying}) for c in visitors)) or [frozenset()]


class PhaseActivations:
    """Adds up the calls that a trainer is taken to make in one phase.

    A phase runs whatever it has on the device, one component after another. Each call's bytes come
    from a trace, and what a reader should know about a trace is added to `notes`. Of the
    on-demand components, only the calls of these `visitors` count.
    """

    def __init__(self, run: Run, phase: PhaseLayout, visitors: frozenset[str]) -> None:
        self._run, self._workload, self._phase = run, run.workload, phase
        self._calls = PhaseCalls(run, phase)
        self._running = self._calls.running
        self._on_device = [
            c for c in self._running if c.place != Place.ON_DEMAND or c.name in visitors
        ]
        self.notes: list[str] = []
        self.gaps = 0
        """The most that any of the calls so far leaves unused in the allocator."""

    @property
    def is_training(self) -> bool:
        return self._calls.is_training

    def usage(self) -> Usage:
        """The phase's peak, with the gradients that exist by then and the streaming buffers."""
        self._calls.check_known(self._on_device)
        if self.is_training:
            return self._training_step()
        if self._phase.name == "cache_latents" and self._run.habits.images_cached_at_once:
            return self._inference("encode", self._run.habits.images_cached_at_once, autocast=False)
        if self._phase.name in CACHING:
            return self._inference("encode", self._workload.batch_size, autocast=False)
        return self._inference("decode", None, autocast=True)

    def _inference(self, vae_task: str, batch: int | None, autocast: bool) -> Usage:
        """With no `batch`, it makes one guided sample."""
        encoders = with_role(self._on_device, "text_encoder")
        calls = [self._calls.text(c, "infer", batch, autocast) for c in encoders]
        # A ControlNet is traced together with its UNet, whichever of the two is visiting.
        beside = self._running if any(map(is_controlnet, self._on_device)) else self._on_device
        calls += [self._calls.denoise(c, "infer") for c in with_role(beside, *DENOISERS)]
        calls += self._calls.vaes(with_role(self._on_device, "vae"), vae_task, batch or 1, autocast)
        return Usage(max((self._usage_of(call).peak for call in calls), default=0))

    def _training_step(self) -> Usage:
        calls = self._calls.training(self._on_device)
        frozen = [self._usage_of(call) for call in calls.frozen]
        texts = [self._usage_of(call) for call in calls.texts]
        steps = [self._usage_of(call) for call in calls.denoisers]

        peaks = [call.peak for call in frozen]
        held_by_texts = sum(text.held for text in texts)
        peaks += [held_by_texts + step.peak for step in steps]
        # The encoders' backward comes last, when every other gradient exists.
        others = [c for c in self._on_device if c.role != "text_encoder"]
        gradients = LearningCall(others, self._run, self._phase).staying
        peaks.append(gradients + sum(text.peak for text in texts))
        host = sum(text.host for text in texts) + max((step.host for step in steps), default=0)
        return Usage(max(peaks), host=host)

    def _usage_of(self, made: Call) -> Usage:
        component, settings, sizes = made
        cast = self._cast_layer(made)
        if cast:
            settings = attrs.evolve(settings, quantize=None)
        own_trace = other_code.own_trace(self._run, made)
        if own_trace is None:
            usage = self._traced(component, settings, sizes)
        elif component.state.offload_activations:
            usage = own_trace.offloaded
        else:
            usage = own_trace.resident
        learning = sum(c.learners.gradient_bytes for c in self._on_device if c.learners)
        own = [component, *filter(is_controlnet, self._running if settings.controlnet else ())]
        call = LearningCall(own, self._run, self._phase)
        gathered = 0
        freeing = attrs.evolve(settings, frees_gradients=True)
        trace_freeing = functools.partial(self._traced, component, freeing, sizes)
        if any(each.is_sharded for each in own):
            sharded = ShardedCall(own, self._workload.gradient_accumulation > 1)
            gathered, learning = sharded.largest, learning - call.leaving
            if settings.task == "train":
                usage = sharded.training(usage, trace_freeing)
            else:
                uncached = settings.autocast and call.has_casts
                usage = sharded.inference(trace_freeing() if uncached else usage)
        elif settings.task == "train":
            usage, learning = call.training(usage, trace_freeing), learning - call.leaving
        elif settings.autocast and call.casts_streamed_learners:
            usage, learning = call.inference(trace_freeing()), learning - call.leaving
        extra = other_code.beyond_trace(self._run, made, is_traced=own_trace is None)
        # These pile up as the saved activations go.
        extra += max(0, other_code.stale_prefetches(self._run, made) - usage.held)
        extra += component.weights.unpacking if component.weights else 0
        usage = usage._replace(peak=usage.peak + extra)
        if component.role == "vae":
            gaps = allowance.gaps_in_vae(usage, sizes)
        elif own_trace and usage.host:
            gaps = allowance.gaps_in_one_block(usage)
        else:
            gaps = allowance.gaps_in_network(usage, learning + call.lasting_casts)
        self.gaps = max(self.gaps, gaps + allowance.gaps_beside_collectives(gathered))
        buffers = cast + component.buffers
        if not own_trace:  # Such a network waits for each copy.
            buffers += activations_in_flight(usage.host)
        return Usage(usage.peak + buffers, usage.held + buffers, usage.host)

    def _cast_layer(self, call: Call) -> int:
        """The 16-bit copies of an encoder's largest fp8 layer, where that is all unpacking takes.

        Through fp32, the head of a language model takes several GiB. Other layers are too small
        for the difference to matter.
        """
        is_only_run = call.component.role == "text_encoder" and call.settings.task == "infer"
        copies = self._run.habits.unpacked_copies
        if not (copies and is_only_run and call.settings.quantize == FP8):
            return 0
        weights = call.component.weights.weights if call.component.weights else []
        return (
            copies
            * 2
            * max((weight.numel for weight in weights if weight.itemsize == 1), default=0)
        )

    def _traced(self, component: ComponentInPhase, settings: TraceSettings, sizes: Sizes) -> Usage:
        try:
            trace = self._run.model.trace(component.name, settings, sizes)
        except NotTraced as cause:
            raise NotTraced(f"{component.name!r} cannot be traced: {cause}") from None
        if trace.reads_values:
            self.notes.append(
                f"{component.name!r} branches on its tensors' values, which a trace takes to be "
                "0. Its activations may differ."
            )
        return trace.offloaded if component.state.offload_activations else trace.resident
