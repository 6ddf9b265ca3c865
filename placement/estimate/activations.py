"""What runs in a phase, and the memory that it takes beyond weights and optimizer state."""

from __future__ import annotations

import attrs

from placement.estimate.catalog import Model
from placement.estimate.components import ComponentInPhase
from placement.estimate.tables.trace_settings import TraceSettings, Usage, evaluate
from placement.estimate.weights import Weights
from placement.estimate.workloads import DEFAULT_VAE, geometry_of
from placement.policy.roles import DENOISERS
from placement.policy.rules import ACCELERATOR
from placement.policy.state import Workload
from placement.policy.streaming import slot_bytes

# A video VAE is in a steady state by this many latent frames; later ones add only their output.
_STEADY = 4


class Untraced(Exception):
    """Why a phase's activations are not known."""


@attrs.frozen
class PhaseActivations:
    model: Model
    workload: Workload
    phase: str
    parts: list[ComponentInPhase]

    def usage(self) -> Usage:
        """The phase's peak, with the gradients that exist by then and the streaming slots."""
        running = [part for part in self.parts if part.place == ACCELERATOR]
        for part in running:
            if part.role not in ("vae", "text_encoder", *DENOISERS) and not _is_controlnet(part):
                raise Untraced(f"how {part.name!r} is run is not known")
        encoders = [part for part in running if part.role == "text_encoder"]
        vaes = [part for part in running if part.role == "vae"]
        denoisers = [part for part in running if part.role in DENOISERS]
        if self.is_training:
            return self._train(vaes, encoders, denoisers)
        caching = self.phase in ("cache_latents", "cache_text")
        batch = self.workload.batch_size or 1 if caching else 1
        peaks = [self._text(part, "infer", batch, not caching).peak for part in encoders]
        peaks += [self._denoise(part, "infer").peak for part in denoisers]
        for part in vaes:
            peaks.append(self._vae(part, "encode" if caching else "decode", batch, not caching))
        return Usage(max(peaks, default=0))

    @property
    def is_training(self) -> bool:
        return any(p.trains and p.place == ACCELERATOR for p in self.parts)

    def _train(
        self,
        vaes: list[ComponentInPhase],
        encoders: list[ComponentInPhase],
        denoisers: list[ComponentInPhase],
    ) -> Usage:
        batch = self.workload.batch_size or 1
        if any(part.learns for part in vaes):
            raise Untraced("training a VAE is not traced")
        peaks = [self._vae(part, "encode", batch, False) for part in vaes]
        peaks += [self._text(p, "infer", batch, False).peak for p in encoders if not p.learns]
        texts = [self._text(part, "train", batch, True) for part in encoders if part.learns]
        held = sum(usage.held for usage in texts)
        learning = [part for part in denoisers if part.state.training or part.learns] or denoisers
        steps = [self._denoise(part, "train", bool(texts)) for part in learning]
        peaks += [held + usage.peak for usage in steps]
        # The encoders' backward comes last, when every other gradient exists.
        others = [p.learners for p in self.parts if p.learners and p.role != "text_encoder"]
        peaks.append(sum(learners.nbytes for learners in others) + sum(u.peak for u in texts))
        host = sum(usage.host for usage in texts) + max((u.host for u in steps), default=0)
        return Usage(max(peaks), host=host)

    def _run(self, part: ComponentInPhase, task: str, batch: int, autocast: bool) -> TraceSettings:
        weights = _weights(part)
        half, learner_half = _precision(weights, part)
        adapted = weights.adapter_bytes > 0
        return TraceSettings(
            task=task,
            half=half,
            learner_half=learner_half,
            autocast=autocast and self.workload.autocast is not None,
            trainable=part.selectors if part.learns else (),
            lora=weights.lora if adapted else (),
            dropout=adapted and task == "train" and bool(self.workload.lora_dropout),
            quantize=weights.table.quantize or weights.settings.quantize,
            checkpointing=task == "train" and bool(self.workload.gradient_checkpointing),
            single=batch == 1,
            gpu=self.model.gpu,
        )

    def _evaluate(self, part: ComponentInPhase, run: TraceSettings, **sizes: float) -> Usage:
        terms = self.model.terms(part.name, run)
        if isinstance(terms, str):
            raise Untraced(f"{part.name!r} cannot be traced: {terms}")
        rank = _weights(part).table.rank or self.workload.lora_rank or 1
        usage = evaluate(terms, {"r": rank, **sizes}, bool(part.state.offload_activations))
        slots = slot_bytes(part.streamed)
        return Usage(usage.peak + slots, usage.held + slots, usage.host)

    def _latents(self) -> tuple[float, float, int]:
        if self.workload.resolution is None:
            raise Untraced("workload.resolution is not given")
        vae = geometry_of(self.model, "vae") or DEFAULT_VAE
        height, width = (side / vae.scale for side in self.workload.resolution)
        return height, width, ((self.workload.frames or 1) - 1) // vae.frame_scale + 1

    def _text(self, part: ComponentInPhase, task: str, batch: int, autocast: bool) -> Usage:
        limit = _weights(part).table.geometry.tokens
        tokens = min(filter(None, (self.workload.text_tokens, limit)), default=None)
        if tokens is None:
            raise Untraced("workload.text_tokens is not given")
        return self._evaluate(part, self._run(part, task, batch, autocast), b=batch, t=tokens)

    def _vae(self, part: ComponentInPhase, task: str, batch: int, autocast: bool) -> int:
        height, width, frames = self._latents()
        run = self._run(part, task, batch, autocast)

        def peak(chunks: int) -> int:
            chunked = attrs.evolve(run, chunks=chunks)
            return self._evaluate(part, chunked, b=batch, h=height, w=width).peak

        if frames <= _STEADY:
            return peak(frames)
        return peak(_STEADY) + (frames - _STEADY) * (peak(_STEADY) - peak(_STEADY - 1))

    def _denoise(self, part: ComponentInPhase, task: str, text_learns: bool = False) -> Usage:
        geometry = _weights(part).table.geometry
        batch = self.workload.batch_size or 1 if task == "train" else geometry.guided_batch
        run = attrs.evolve(self._run(part, task, batch, True), text_learns=text_learns)
        for other in self.parts:
            if _is_controlnet(other) and other.place == ACCELERATOR and part.role == "unet":
                half = _precision(_weights(other), other)[0]
                run = attrs.evolve(
                    run, controlnet="half" if half else "full", controlnet_learns=other.learns
                )
        height, width, frames = self._latents()
        tokens = (self.workload.text_tokens or geometry.tokens or 1) + geometry.extra_tokens
        height, width = height / geometry.cell, width / geometry.cell
        return self._evaluate(part, run, b=batch, h=height, w=width, f=frames, t=tokens)


def _is_controlnet(part: ComponentInPhase) -> bool:
    spec = part.weights.table.spec if part.weights else None
    return spec is not None and spec.class_name == "ControlNetModel"


def _weights(part: ComponentInPhase) -> Weights:
    if part.weights is None:
        raise Untraced(f"the size of {part.name!r} is not known")
    return part.weights


def _precision(weights: Weights, part: ComponentInPhase) -> tuple[bool, bool]:
    """Whether the base weights have 16 bits, and whether those that learn do."""
    learning = part.learners.weights if part.learners else ()
    adapters = [weights.first_adapter] if weights.first_adapter else []
    learner = next(iter([*learning[:1], *adapters]), None)
    return weights.base_itemsize == 2, learner is not None and learner.itemsize == 2
