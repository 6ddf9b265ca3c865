"""What runs in a phase, and the memory that it takes beyond weights and optimizer state."""

from __future__ import annotations

import functools

import attrs

from placement.estimate import workloads
from placement.estimate.catalog import Model
from placement.estimate.memory import allowance
from placement.estimate.memory.layout import RUNNING, ComponentInPhase, PhaseLayout
from placement.estimate.memory.learning_call import LearningCall
from placement.estimate.memory.weights import ComponentWeights
from placement.estimate.tables.table import DENOISER, VAE, VOCODER
from placement.estimate.tables.trace_settings import NotTraced, Sizes, TraceSettings, Usage
from placement.policy.roles import DENOISERS
from placement.policy.rules import ACCELERATOR
from placement.policy.state import EXTERNAL, ON_DEMAND, Workload
from placement.policy.streaming import activations_in_flight, buffer_bytes

_CACHING = ("cache_latents", "cache_text")


def visitor_sets(phase: PhaseLayout) -> list[frozenset[str]]:
    """The on-demand components that are on the device together, at one time or another."""
    running = [c for c in phase.components.values() if c.place in RUNNING]
    visitors = [c for c in running if c.place == ON_DEMAND]
    staying = set()
    if any(component.trains for component in running):
        # These feed a denoiser, and stay for their backward. Denoisers are taken to take turns.
        feeding = [c for c in visitors if c.role not in DENOISERS]
        staying = {c.name for c in feeding if c.learns or c.state.training}
    return list(dict.fromkeys(frozenset({c.name, *staying}) for c in visitors)) or [frozenset()]


class PhaseActivations:
    """Adds up the calls that a trainer is taken to make in one phase.

    A phase runs whatever it has on the device, one component after another. Each call's bytes come
    from a trace, and what a reader should know about a trace is added to `notes`. Of the
    on-demand components, only the calls of these `visitors` count.
    """

    def __init__(
        self, model: Model, workload: Workload, phase: PhaseLayout, visitors: frozenset[str]
    ) -> None:
        self._model, self._workload, self._phase = model, workload, phase
        self._batch = workload.batch_size or 1
        self._running = [c for c in phase.components.values() if c.place in RUNNING]
        self._on_device = [c for c in self._running if c.place == ACCELERATOR or c.name in visitors]
        self._training = workload
        if not self.is_training and phase.name not in _CACHING:
            self._workload = workloads.for_sampling(workload)
        self.notes: list[str] = []
        self.gaps = 0
        """The most that any of the calls so far leaves unused in the allocator."""

    @property
    def is_training(self) -> bool:
        return any(component.trains for component in self._running)

    def usage(self) -> Usage:
        """The phase's peak, with the gradients that exist by then and the streaming buffers."""
        if any(component.place == EXTERNAL for component in self._phase.components.values()):
            raise NotTraced("what an external component holds is not known")
        for component in self._on_device:
            is_known = component.role in ("vae", "text_encoder", *DENOISERS)
            # What is there only because no state moves it is not taken to run.
            if component.state.device and not (is_known or _is_controlnet(component)):
                raise NotTraced(f"how {component.name!r} is run is not known")
        if self.is_training:
            return self._training_step()
        if self._phase.name in _CACHING:
            return self._inference("encode", self._batch, autocast=False)
        return self._inference("decode", None, autocast=True)

    def _with_role(self, *roles: str) -> list[ComponentInPhase]:
        return [component for component in self._on_device if component.role in roles]

    def _inference(self, vae_task: str, batch: int | None, autocast: bool) -> Usage:
        """With no `batch`, it makes one guided sample."""
        calls = [self._text(c, "infer", batch, autocast) for c in self._with_role("text_encoder")]
        # A ControlNet is traced together with its UNet, whichever of the two is visiting.
        beside = self._running if any(map(_is_controlnet, self._on_device)) else self._on_device
        calls += [self._denoise(c, "infer") for c in beside if c.role in DENOISERS]
        calls += [self._vae(c, vae_task, batch or 1, autocast) for c in self._with_role("vae")]
        return Usage(max((call.peak for call in calls), default=0))

    def _training_step(self) -> Usage:
        vaes, encoders = self._with_role("vae"), self._with_role("text_encoder")
        if any(vae.learns for vae in vaes):
            raise NotTraced("training a VAE is not traced")
        frozen = [self._vae(vae, "encode", self._batch, autocast=False) for vae in vaes]
        frozen += [self._text(c, "infer", self._batch, False) for c in encoders if not c.learns]
        texts = [self._text(c, "train", self._batch, True) for c in encoders if c.learns]
        denoisers = [c for c in self._running if c.role in DENOISERS]
        stepped = [c.name for c in denoisers if c.state.training or c.learns]
        steps = []
        for denoiser in self._with_role(*DENOISERS):
            if denoiser.name in stepped or not stepped:
                steps.append(self._denoise(denoiser, "train", self._batch, bool(texts)))
            else:  # A teacher.
                frozen.append(self._denoise(denoiser, "infer", self._batch))

        peaks = [call.peak for call in frozen]
        held_by_texts = sum(text.held for text in texts)
        peaks += [held_by_texts + step.peak for step in steps]
        # The encoders' backward comes last, when every other gradient exists.
        others = [c for c in self._on_device if c.role != "text_encoder"]
        gradients = LearningCall(others, self._workload, self._phase).staying
        peaks.append(gradients + sum(text.peak for text in texts))
        host = sum(text.host for text in texts) + max((step.host for step in steps), default=0)
        return Usage(max(peaks), host=host)

    def _text(
        self, encoder: ComponentInPhase, task: str, batch: int | None, autocast: bool
    ) -> Usage:
        geometry = _weights(encoder).table.geometry
        tokens = workloads.caption_tokens(self._model, self._workload)
        tokens = min(tokens, geometry.tokens or tokens)
        sizes = Sizes(batch=batch or geometry.guided_batch, tokens=tokens + geometry.extra_tokens)
        return self._call(encoder, self._settings(encoder, task, autocast), sizes)

    def _vae(self, vae: ComponentInPhase, task: str, batch: int, autocast: bool) -> Usage:
        geometry = _weights(vae).table.geometry
        if geometry.kind == VOCODER and task == "encode":
            return Usage(0)
        sizes = workloads.vae_sizes(self._model, self._workload, geometry)
        sizes = sizes._replace(batch=batch * sizes.batch)
        settings = self._settings(vae, task, autocast)
        if workloads.is_tiled(self._workload, geometry):
            settings = attrs.evolve(settings, tiling=True)
        if task == "decode" and geometry.kind == VAE and not geometry.video:
            # An image decoder's maps are channels-last from its attention on, so its norms matter.
            settings = attrs.evolve(settings, channels_last_norm=self._model.channels_last_norm)
        return self._call(vae, settings, sizes)

    def _denoise(
        self,
        denoiser: ComponentInPhase,
        task: str,
        batch: int | None = None,
        text_learns: bool = False,
    ) -> Usage:
        """With no `batch`, it makes one guided sample."""
        settings = attrs.evolve(self._settings(denoiser, task, True), text_learns=text_learns)
        for controlnet in filter(_is_controlnet, self._running):
            if denoiser.role == "unet":
                precision = "half" if _weights(controlnet).base_itemsize == 2 else "full"
                settings = attrs.evolve(
                    settings, controlnet=precision, controlnet_learns=controlnet.learns
                )
        table = _weights(denoiser).table
        geometry = table.geometry
        if table.spec and geometry.kind != DENOISER:
            raise NotTraced(f"how {denoiser.name!r} takes its latents is not known")
        sizes = workloads.denoiser_sizes(self._model, self._workload, geometry, self._training)
        return self._call(denoiser, settings, sizes._replace(batch=batch or geometry.guided_batch))

    def _settings(self, component: ComponentInPhase, task: str, autocast: bool) -> TraceSettings:
        weights, workload = _weights(component), self._workload
        learners = component.learners.weights if component.learners else []
        learner = learners[0] if learners else weights.first_adapter
        lora = weights.parameters.lora_targets
        return TraceSettings(
            task=task,
            half=weights.base_itemsize == 2,
            learner_half=learner is not None and learner.itemsize == 2,
            autocast=autocast and workload.autocast is not None,
            trainable=weights.selectors_for(component.learners, component.state.selectors),
            lora=lora,
            dropout=bool(lora and task == "train" and workload.lora_dropout),
            quantize=weights.table.quantize or weights.parameters.settings.quantize,
            checkpointing=task == "train" and bool(workload.gradient_checkpointing),
            gpu=self._model.gpu,
        )

    def _call(self, component: ComponentInPhase, settings: TraceSettings, sizes: Sizes) -> Usage:
        if settings.lora:
            rank = _weights(component).table.rank or self._workload.lora_rank or 1
            sizes = sizes._replace(rank=rank)
        usage = self._traced(component, settings, sizes)
        learning = sum(c.learners.gradient_bytes for c in self._on_device if c.learners)
        own = [component, *filter(_is_controlnet, self._running if settings.controlnet else ())]
        call = LearningCall(own, self._workload, self._phase)
        freeing = attrs.evolve(settings, frees_gradients=True)
        trace_freeing = functools.partial(self._traced, component, freeing, sizes)
        if settings.task == "train":
            usage, learning = call.training(usage, trace_freeing), learning - call.leaving
        elif settings.autocast and call.casts_streamed_learners:
            usage, learning = call.inference(trace_freeing()), learning - call.leaving
        if component.role == "vae":
            gaps = allowance.gaps_in_vae(usage, sizes)
        else:
            gaps = allowance.gaps_in_network(usage, learning)
        self.gaps = max(self.gaps, gaps)
        buffers = buffer_bytes(list(component.streamed.values()))
        buffers += activations_in_flight(usage.host)
        return Usage(usage.peak + buffers, usage.held + buffers, usage.host)

    def _traced(self, component: ComponentInPhase, settings: TraceSettings, sizes: Sizes) -> Usage:
        try:
            trace = self._model.trace(component.name, settings, sizes)
        except NotTraced as cause:
            raise NotTraced(f"{component.name!r} cannot be traced: {cause}") from None
        if trace.reads_values:
            self.notes.append(
                f"{component.name!r} branches on its tensors' values, which a trace takes to be "
                "0. Its activations may differ."
            )
        return trace.offloaded if component.state.offload_activations else trace.resident


def _is_controlnet(component: ComponentInPhase) -> bool:
    spec = component.weights.table.spec if component.weights else None
    return spec is not None and spec.class_name == "ControlNetModel"


def _weights(component: ComponentInPhase) -> ComponentWeights:
    if component.weights is None:
        raise NotTraced(f"the size of {component.name!r} is not known")
    return component.weights
