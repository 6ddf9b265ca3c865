"""The calls that a trainer is taken to make in a phase, each with its settings and its sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs

from placement.estimate import workloads
from placement.estimate.habits import Decoding
from placement.estimate.memory.layout import ComponentInPhase, PhaseLayout
from placement.estimate.memory.weights import ComponentWeights
from placement.estimate.run import Run
from placement.models.table import DENOISER, VAE, VOCODER
from placement.models.trace_settings import NotTraced, Sizes, TraceSettings
from placement.plan.roles import DENOISERS
from placement.plan.state import RUNNING, Place

CACHING = ("cache_latents", "cache_text")


class Call(NamedTuple):
    component: ComponentInPhase
    settings: TraceSettings
    sizes: Sizes


class BatchCalls(NamedTuple):
    """What one batch of training runs."""

    frozen: list[Call]
    """Those with no backward: VAEs, encoders that do not learn, and teachers."""
    texts: list[Call]
    """The encoders that learn."""
    denoisers: list[Call]
    """They take turns, as two experts do. Each has any ControlNet in its call."""


class PhaseCalls:
    """Says how each of the components that are `running` in one phase is called."""

    def __init__(self, run: Run, phase: PhaseLayout) -> None:
        self._model, self._workload, self._phase = run.model, run.workload, phase
        self.running = [c for c in phase.components.values() if c.place in RUNNING]
        self.is_training = any(component.trains for component in self.running)
        self._training, self._habits = run.workload, run.habits
        if not self.is_training and phase.name not in CACHING:
            self._workload = workloads.for_sampling(run.workload)

    def check_known(self, components: Iterable[ComponentInPhase]) -> None:
        if any(component.place == Place.EXTERNAL for component in self._phase.components.values()):
            raise NotTraced("what an external component holds is not known")
        for component in components:
            is_known = component.role in ("vae", "text_encoder", *DENOISERS)
            # What is there only because no state moves it is not taken to run.
            if component.state.place and not (is_known or is_controlnet(component)):
                raise NotTraced(f"how {component.name!r} is run is not known")

    def is_stepped(self, component: ComponentInPhase) -> bool:
        """Whether it is a denoiser that training goes back through, and so no teacher."""
        denoisers = with_role(self.running, *DENOISERS)
        stepped = [c for c in denoisers if c.state.training or c.learns] or denoisers
        return any(component is denoiser for denoiser in stepped)

    def training(self, components: Sequence[ComponentInPhase]) -> BatchCalls:
        batch = self._workload.batch_size
        vaes, encoders = with_role(components, "vae"), with_role(components, "text_encoder")
        if any(vae.learns for vae in vaes):
            raise NotTraced("training a VAE is not traced")
        frozen = self.vaes(vaes, "encode", batch, autocast=False)
        frozen += [self.text(c, "infer", batch, False) for c in encoders if not c.learns]
        texts = [self.text(c, "train", batch, True) for c in encoders if c.learns]
        denoisers = []
        for denoiser in with_role(components, *DENOISERS):
            if self.is_stepped(denoiser):
                denoisers.append(self.denoise(denoiser, "train", batch, bool(texts)))
            else:
                frozen.append(self.denoise(denoiser, "infer", batch))
        return BatchCalls(frozen, texts, denoisers)

    def text(self, encoder: ComponentInPhase, task: str, batch: int | None, autocast: bool) -> Call:
        geometry = _weights(encoder).table.geometry
        tokens = workloads.caption_tokens(self._model, self._workload)
        tokens = min(tokens, geometry.tokens or tokens)
        sizes = Sizes(batch=batch or geometry.guided_batch, tokens=tokens + geometry.extra_tokens)
        return self._call(encoder, self._settings(encoder, task, autocast), sizes)

    def vaes(
        self, components: Iterable[ComponentInPhase], task: str, batch: int, autocast: bool
    ) -> list[Call]:
        """A vocoder has no part in encoding."""
        if task == "encode":
            components = [c for c in components if _weights(c).table.geometry.kind != VOCODER]
        return [self._vae(component, task, batch, autocast) for component in components]

    def _vae(self, vae: ComponentInPhase, task: str, batch: int, autocast: bool) -> Call:
        geometry = _weights(vae).table.geometry
        sizes = workloads.vae_sizes(self._model, self._workload, geometry)
        sizes = sizes._replace(batch=batch * sizes.batch)
        settings = self._settings(vae, task, autocast)
        if task == "decode" and self._habits.decoding is Decoding.NO_AUTOCAST:
            settings = attrs.evolve(settings, autocast=False)
        elif task == "decode" and self._habits.decoding is Decoding.WIDENED:
            settings = attrs.evolve(settings, half=False)
        if workloads.is_tiled(self._workload, geometry):
            settings = attrs.evolve(settings, tiling=True)
        if task == "decode" and geometry.kind == VAE and not geometry.video:
            # An image decoder's maps are channels-last from its attention on, so its norms matter.
            settings = attrs.evolve(settings, channels_last_norm=self._model.channels_last_norm)
        return self._call(vae, settings, sizes)

    def denoise(
        self,
        denoiser: ComponentInPhase,
        task: str,
        batch: int | None = None,
        text_learns: bool = False,
    ) -> Call:
        """With no `batch`, it makes one guided sample."""
        settings = self._settings(denoiser, task, True)
        # Where every layer learns, backward goes along the caption's way in any case.
        if text_learns and settings.lora != ("all-linear",) and settings.trainable != ("all",):
            settings = attrs.evolve(settings, text_learns=True)
        for controlnet in filter(is_controlnet, self.running):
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
        if lora and self._habits.lora_traced_as:
            lora = self._habits.lora_traced_as
        has_dropout = bool(workload.lora_dropout) and self._habits.drops_inputs
        return TraceSettings(
            task=task,
            half=weights.base_itemsize == 2,
            learner_half=learner is not None and learner.itemsize == 2,
            autocast=autocast and workload.autocast is not None,
            trainable=weights.selectors_for(component.learners, component.state.selectors),
            lora=lora,
            dropout=bool(lora and task == "train" and has_dropout),
            quantize=weights.table.quantize or weights.parameters.settings.quantize,
            checkpointing=task == "train" and workload.gradient_checkpointing,
            gpu=self._model.gpu,
        )

    def _call(self, component: ComponentInPhase, settings: TraceSettings, sizes: Sizes) -> Call:
        if settings.lora:
            rank = _weights(component).table.rank or self._workload.lora_rank
            sizes = sizes._replace(rank=rank)
        return Call(component, settings, sizes)


def with_role(components: Iterable[ComponentInPhase], *roles: str) -> list[ComponentInPhase]:
    return [component for component in components if component.role in roles]


def is_controlnet(component: ComponentInPhase) -> bool:
    spec = component.weights.table.spec if component.weights else None
    return spec is not None and spec.class_name == "ControlNetModel"


def _weights(component: ComponentInPhase) -> ComponentWeights:
    if component.weights is None:
        raise NotTraced(f"the size of {component.name!r} is not known")
    return component.weights
