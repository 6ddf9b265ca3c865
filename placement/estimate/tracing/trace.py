"""Tracing one call of a real diffusers or transformers model on the meta device."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from placement.checkpoints.model_folder import ModelSpec
from placement.errors import first_line
from placement.estimate.tracing.calls import steps, vae_steps
from placement.estimate.tracing.calls.factory import InputFactory
from placement.estimate.tracing.describe import on_meta
from placement.estimate.tracing.kernels import HALF, Kernels, QuantizedLinear
from placement.estimate.tracing.recorder import Recorder
from placement.estimate.tracing.timeline import Timeline
from placement.models.controlnet import controlnet_for
from placement.models.lora import lora_layers
from placement.models.table import Row
from placement.models.trace_settings import NotTraced, Sizes, Trace, TraceSettings
from placement.plan import parameters as rules
from placement.runtime.modules.blocks import find_blocks
from placement.runtime.modules.build import build
from placement.runtime.modules.inventory import scan
from placement.runtime.modules.selectors import LiveParameters
from placement.version import installed

# Older releases place and stream as well, but lack some of what a trace relies on.
_TRACEABLE_FROM = {"diffusers": (0, 36), "transformers": (5, 0)}


def trace(spec: ModelSpec, rows: Sequence[Row], settings: TraceSettings, sizes: Sizes) -> Trace:
    """What one call takes at exactly these sizes. `rows` are those of the spec's own table."""
    try:
        return _record_afresh(spec, rows, settings, sizes).summary()
    except Exception as error:
        cause = first_line(error)[:200]
        needed = _TRACEABLE_FROM.get(spec.library, (0, 0))
        if spec.library in _TRACEABLE_FROM and installed(spec.library) < needed:
            cause = f"that needs {spec.library} {needed[0]}.{needed[1]} or later ({cause})"
        raise NotTraced(cause) from error


def _record_afresh(
    spec: ModelSpec, rows: Sequence[Row], settings: TraceSettings, sizes: Sizes
) -> Timeline:
    def attempt(masks_on_host: bool) -> Timeline:
        with _quietly(), on_meta():
            model = build(spec)
        return record(set_up(model, spec, rows, settings, sizes), settings, sizes, masks_on_host)

    return with_host_masks_if_need_be(attempt, spec, settings)


def with_host_masks_if_need_be(
    attempt: Callable[[bool], Timeline], spec: ModelSpec, settings: TraceSettings
) -> Timeline:
    """A denoiser that fails, or reads values, is tried again with masks that have values."""
    if spec.library != "diffusers" or settings.task in ("encode", "decode"):
        return attempt(False)
    try:
        timeline = attempt(False)
    except (RuntimeError, ValueError):
        return attempt(True)
    if timeline.reads_values:
        with contextlib.suppress(RuntimeError, ValueError):
            return attempt(True)
    return timeline


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(), torch.inference_mode(False):
        warnings.simplefilter("ignore")
        yield


def set_up(
    model: nn.Module, spec: ModelSpec, rows: Sequence[Row], settings: TraceSettings, sizes: Sizes
) -> list[nn.Module]:
    """Make a fresh model on the meta device ready for a call. Return it, and any ControlNet."""
    with _quietly(), on_meta():
        _equip(model, rows, settings, sizes.rank)
        models = [model, _build_controlnet(spec, settings)] if settings.controlnet else [model]
    if settings.frees_gradients:
        _free_gradients_by_block(models)
    return models


def record(
    models: Sequence[nn.Module],
    settings: TraceSettings,
    sizes: Sizes,
    masks_on_host: bool = False,
    tick: Callable[[], int] | None = None,
) -> Timeline:
    """`tick` is the clock of the timeline, for a caller that wants to note moments on it."""
    dtype = HALF if settings.half else torch.float32
    make = InputFactory(sizes, dtype, torch.device("meta"), masks_on_host)
    with _quietly():
        component = scan("", models)
        recorder = Recorder((ref.tensor for ref in component.refs), tick)
        if settings.task in ("train", "infer"):  # A VAE is one stretch, whatever its frames.
            recorder.work.watch(find_blocks(models[:1]))
        for layer in component.modules:
            if isinstance(layer, QuantizedLinear):
                layer.unpacking = recorder.work.paused
        try:
            return _run(recorder, settings, make, *models)
        finally:
            for clear in component.memos:
                clear()


def _run(
    recorder: Recorder,
    settings: TraceSettings,
    make: InputFactory,
    model: Any,
    controlnet: Any = None,
) -> Timeline:
    @contextlib.contextmanager
    def forward() -> Iterator[None]:
        hooks = torch.autograd.graph.saved_tensors_hooks(recorder.pack, lambda unpack: unpack())
        with hooks, Kernels(settings):
            yield

    turn = None
    with torch.set_grad_enabled(settings.task == "train"), recorder:
        if settings.task in ("encode", "decode"):
            vae_steps.run_vae(model, make, forward, settings.task)
        elif steps.is_encoder(model):
            loss, _variables = steps.encode_text(model, make, forward)
        else:
            loss, _variables = steps.denoise(model, make, forward, settings.text_learns, controlnet)
        if settings.task == "train":
            turn = recorder.tick()
            if loss.requires_grad:
                recorder.work.begin_backward()
                loss.backward()
    return Timeline.of(recorder, turn)


def _free_gradients_by_block(models: Sequence[nn.Module]) -> None:
    """As a streamed block's are: they are on their way down while the next block makes its own."""
    recent: list[list[torch.Tensor]] = []

    def after(learners: list[torch.Tensor], _: torch.Tensor) -> None:
        # A block with a weight that gets no gradient is known to be done only by the next one.
        if not recent or recent[-1] is not learners:
            recent.append(learners)
        is_complete = all(learner.grad is not None for learner in learners)
        while len(recent) > (1 if is_complete else 2):
            for learner in recent.pop(0):
                learner.grad = None

    for block in find_blocks(models):
        learners: list[torch.Tensor] = [p for p in block.parameters() if p.requires_grad]
        for learner in learners:
            learner.register_post_accumulate_grad_hook(functools.partial(after, learners))


def _equip(model: nn.Module, rows: Sequence[Row], settings: TraceSettings, rank: int) -> None:
    """Quantise, inject, cast and freeze, in the order that a trainer does."""
    if settings.quantize:
        for row in rows:
            if row.is_quantized_by(settings.quantize):
                layer: Any = model.get_submodule(row.name.removesuffix(".weight"))
                layer.__class__ = QuantizedLinear
                layer.method, layer.gpu = settings.quantize, settings.gpu
    if settings.lora:
        _inject_lora(model, lora_layers(rows, settings.lora), rank, settings.dropout)
    _cast_and_freeze(model, settings.trainable, settings.half, settings.learner_half)
    learns = any(parameter.requires_grad for parameter in model.parameters())
    if settings.task == "train" and settings.trainable and not learns:
        raise NotTraced("what learns in it is not a LoRA, or a weight of the model's own")
    _set_mode(model, settings)


def _build_controlnet(unet: ModelSpec, settings: TraceSettings) -> nn.Module:
    model = build(controlnet_for(unet))
    half = settings.controlnet == "half"
    _cast_and_freeze(model, ["all" if settings.controlnet_learns else "none"], half, half)
    _set_mode(model, settings)
    return model


def _inject_lora(model: nn.Module, weights: Sequence[Row], rank: int, dropout: bool) -> None:
    """Wrap the layers directly, since PEFT's own search of a large model takes seconds."""
    from peft import LoraConfig
    from peft.tuners.lora import Conv2d, Conv3d, Linear

    config = LoraConfig(r=rank, lora_dropout=0.5 if dropout else 0, init_lora_weights=False)
    for weight in weights:
        path = weight.name.removesuffix(".weight")
        wrapper = {2: Linear, 4: Conv2d, 5: Conv3d}[len(weight.shape)]
        # Up to peft 0.18 a layer takes the settings one by one, and ignores `config`.
        settings = {"config": config, "r": rank, "lora_dropout": config.lora_dropout}
        layer = wrapper(model.get_submodule(path), "default", **settings)
        model.set_submodule(path, layer)


def _cast_and_freeze(
    model: nn.Module, selectors: Sequence[str], half: bool, learner_half: bool
) -> None:
    component = scan("", [model])
    parameters = LiveParameters(component)
    learning = rules.select(parameters, selectors)
    halved = rules.casts(
        parameters,
        trainable=learning | parameters.adapters.keys(),
        frozen_dtype="bf16" if half else None,
        trainable_dtype="bf16" if learner_half else None,
    )
    for ref in component.parameters:
        ref.tensor.requires_grad_(id(ref.tensor) in learning)
        if id(ref.tensor) in halved:
            ref.tensor.data = ref.tensor.data.to(HALF)


def _set_mode(model: Any, settings: TraceSettings) -> None:
    model.train(settings.task == "train")
    if settings.tiling:
        model.enable_tiling()
    if not settings.checkpointing:
        return

    # The recomputation runs inside backward, where the forward's kernels are no longer in force.
    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), Kernels(settings)

    function = functools.partial(
        checkpoint, use_reentrant=False, context_fn=contexts, preserve_rng_state=False
    )
    model._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=function)
