"""Tracing one run of a real diffusers or transformers model on the meta device."""

from __future__ import annotations

import contextlib
import functools
import json
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from placement.errors import first_line
from placement.estimate.tables import table as tables
from placement.estimate.tables.controlnet import controlnet_for
from placement.estimate.tables.trace_settings import TraceSettings
from placement.estimate.tracing import envelope, steps
from placement.estimate.tracing.describe import describe, on_meta
from placement.estimate.tracing.inputs import DENOISER_SPECS, InputFactory, denoiser_spec, geometry
from placement.estimate.tracing.kernels import HALF, Kernels, QuantisedLinear
from placement.estimate.tracing.recorder import Lifetime, Recorder
from placement.estimate.tracing.symbols import Symbols
from placement.estimate.weights import lora_layers
from placement.policy.model_folder import ModelSpec
from placement.runtime.libraries import huggingface
from placement.runtime.modules import selectors
from placement.runtime.modules.build import build
from placement.runtime.modules.inventory import scan


def trace(spec: ModelSpec, run: TraceSettings) -> dict[str, Any] | str:
    """The run's terms, or the reason why the model cannot be traced."""
    try:
        with warnings.catch_warnings(), torch.inference_mode(False):
            warnings.simplefilter("ignore")
            return _trace(spec, run)
    except Exception as error:
        return first_line(error)[:200]


def _trace(spec: ModelSpec, run: TraceSettings) -> dict[str, Any]:
    rows = _describe(json.dumps(spec)).rows
    known = DENOISER_SPECS.get(spec.class_name)
    lifted = dict(known.unbounded) if known else {}
    if "max_position_embeddings" in spec.config or "CLIP" in spec.class_name:
        lifted["max_position_embeddings"] = 1024
    with on_meta():
        model = build(spec._replace(config=spec.config | lifted))
        symbols = Symbols(_variables(model, run), {size for row in rows for size in row.shape})
        _equip(model, run, rows, symbols.values["r"])
        extra = [_controlnet(spec, run)] if run.controlnet else []
    component = scan("", [model, *extra])
    recorder = Recorder(symbols, (ref.tensor for ref in component.refs))
    sizes = {key: symbols.values[key] for key in "bhwft"}
    sizes["f"] = sizes["f"] if run.task in ("train", "infer") else run.chunks
    make = InputFactory(
        **sizes, dtype=HALF if run.half else torch.float32, device=torch.device("meta")
    )

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        hooks = torch.autograd.graph.saved_tensors_hooks(recorder.pack, lambda unpack: unpack())
        with hooks, Kernels(run.autocast, run.gpu):
            yield

    with torch.set_grad_enabled(run.task == "train"), recorder:
        if run.task in ("encode", "decode"):
            steps.run_vae(model, make, context, run.task)
        elif huggingface.is_transformers(model):
            loss, _held = steps.encode_text(model, make, context)
        else:
            loss, _held = steps.denoise(model, make, context, run.text_learns, *extra)
        turn = recorder.tick()
        if run.task == "train" and loss.requires_grad:
            loss.backward()
    for clear in component.memos:
        clear()
    return _terms(recorder, turn, run.task == "train")


@functools.lru_cache(maxsize=4)
def _describe(spec: str) -> tables.Table:
    return describe(ModelSpec(*json.loads(spec)))


def _variables(model: nn.Module, run: TraceSettings) -> str:
    own = ("" if run.single else "b") + ("r" if run.lora else "")
    if run.task in ("encode", "decode"):
        return f"{own}hw"
    return own + ("t" if not denoiser_spec(model) else "hwft" if geometry(model).video else "hwt")


def _equip(model: Any, run: TraceSettings, rows: Any, rank: int) -> None:
    """Quantise, inject, cast and freeze the model as the run says."""
    for row in rows if run.quantize else ():
        if row.kind == tables.LINEAR and not row.kept:
            layer = model.get_submodule(row.name.removesuffix(".weight"))
            layer.__class__, layer.method, layer.gpu = QuantisedLinear, run.quantize, run.gpu
    if targets := [row.name.removesuffix(".weight") for row in lora_layers(rows, run.lora)]:
        from peft import LoraConfig
        from peft.tuners.lora import Conv2d, Conv3d, Linear

        config = LoraConfig(r=rank, lora_dropout=0.5 * run.dropout, init_lora_weights=False)
        for path in targets:
            layer = model.get_submodule(path)
            kind = {2: Linear, 4: Conv2d, 5: Conv3d}[layer.weight.ndim]
            model.set_submodule(path, kind(layer, "default", config=config, r=rank))
    component, kept = scan("", [model]), huggingface.kept_in_fp32(model)
    learning = set().union(*(selectors.select(component, selector) for selector in run.trainable))
    for ref in component.parameters:
        tensor, key = ref.tensor, id(ref.tensor)
        tensor.requires_grad_(key in learning)
        half = run.learner_half if key in learning or key in component.adapters else run.half
        if half and (key in component.adapters or not kept(component.path(ref))):
            tensor.data = tensor.data.to(HALF)
    _set_mode(model, run)


def _controlnet(unet: ModelSpec, run: TraceSettings) -> nn.Module:
    model = build(controlnet_for(unet)).requires_grad_(run.controlnet_learns)
    for parameter in model.parameters() if run.controlnet == "half" else ():
        parameter.data = parameter.data.to(HALF)
    _set_mode(model, run)
    return model


def _set_mode(model: Any, run: TraceSettings) -> None:
    model.train(run.task == "train")

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), Kernels(run.autocast, run.gpu)

    # The recomputation runs inside backward, where the forward's kernels are no longer in force.
    function = functools.partial(
        checkpoint, use_reentrant=False, context_fn=contexts, preserve_rng_state=False
    )
    if run.checkpointing:
        model._set_gradient_checkpointing(enable=True, gradient_checkpointing_func=function)


def _terms(recorder: Recorder, turn: int, training: bool) -> dict[str, Any]:
    def summary(lives: list[Lifetime]) -> dict[str, Any]:
        ref = envelope.total(life for life in lives if life.born < turn < life.died)
        return {"peaks": envelope.peaks(lives), "held": ref}

    if not training:
        return {"resident": {"peaks": envelope.peaks(recorder.lives)}}
    ends = {life: life.died for life in recorder.lives}
    returned = []
    for saved in recorder.saved:
        last = max(saved.released, saved.returned.died if saved.returned else 0)
        ends[saved.original] = max(ends[saved.original], last)
        returned += [saved.returned] if saved.returned else []
    host = envelope.total(saved.original for saved in recorder.saved)
    return {
        "resident": summary([Lifetime(life.size, life.born, end) for life, end in ends.items()]),
        "offloaded": {**summary([*recorder.lives, *returned]), "host": host},
    }
