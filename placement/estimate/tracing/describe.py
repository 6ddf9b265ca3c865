"""Deriving a component's table from its modules."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from placement.estimate.tables import table as tables
from placement.estimate.tables.table import Row, Table
from placement.estimate.tracing.inputs import geometry
from placement.policy.model_folder import ModelSpec
from placement.runtime.libraries import huggingface, peft
from placement.runtime.libraries.quantizers.registry import is_quantised, quantizer_of, shape_of
from placement.runtime.memory import spans
from placement.runtime.modules.blocks import find_blocks, frozen_by_block
from placement.runtime.modules.build import build
from placement.runtime.modules.inventory import (
    GRADIENT,
    WEIGHT,
    ComponentInventory,
    Inventory,
    TensorRef,
    scan,
)


@contextlib.contextmanager
def on_meta() -> Iterator[None]:
    """Some models draw on the host's generator even so, and a dry run must change nothing."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("meta"):
        yield


def describe(spec: ModelSpec) -> Table:
    with on_meta():
        component = scan("", [build(spec)])
    rows = _rows(Inventory({"": component}, {}, {}), component, measured=False)
    root = component.roots[0]
    return Table(spec, rows, len(find_blocks([root])), geometry(root))


def describe_live(inventory: Inventory, component: ComponentInventory, measured: bool) -> Table:
    root: Any = component.roots[0]
    root = root.get_base_model() if hasattr(root, "get_base_model") else root
    layers = [
        peft.original_name(path)
        for path, module in root.named_modules()
        if peft.is_adapter_layer(module) and peft.ranks([module])
    ]
    return Table(
        _spec(root) if len(component.roots) == 1 else None,
        _rows(inventory, component, measured),
        len(find_blocks(component.roots)),
        geometry(root),
        lora=tuple(layers),
        rank=max(peft.ranks(component.modules), default=None),
        quantize=next(filter(None, (_method(ref.tensor) for ref in component.parameters)), None),
    )


def _spec(root: Any) -> ModelSpec | None:
    for cls in type(root).__mro__:
        library = cls.__module__.partition(".")[0]
        if library in ("diffusers", "transformers") and hasattr(root, "config"):
            config = root.config.to_dict() if library == "transformers" else dict(root.config)
            plain = json.loads(json.dumps(config, default=str))
            unused = ("quantization_config", "dtype")
            kept = {k: v for k, v in plain.items() if k[0] != "_" and k not in unused}
            return ModelSpec(library, cls.__name__, kept)
    return None


def _method(weight: torch.Tensor) -> str | None:
    if quantizer := quantizer_of(weight):
        return quantizer.method_of(weight)
    return "fp8" if is_quantised(weight) and weight.is_floating_point() else None


def _rows(inventory: Inventory, component: ComponentInventory, measured: bool) -> list[Row]:
    frozen = dict.fromkeys((id(ref.tensor) for ref in component.parameters), False)
    blocks = frozen_by_block(inventory, component, frozen)
    block_of = {id(t): index for index, (_, tensors) in enumerate(blocks) for t in tensors}
    kept = [huggingface.kept_in_fp32(root) for root in component.roots]
    layers = map(huggingface.token_embedding, component.roots)
    tokens = {id(layer.weight) for layer in layers if layer is not None}
    visible = set(map(id, component.visible_parameters()))
    sizes, shapes = _sizes(inventory, component)
    rows: dict[int, Row] = {}
    for ref in component.refs:
        tensor, key = ref.tensor, id(ref.tensor)
        if ref.owner is not None or key in rows:
            continue
        name = peft.original_name(component.path(ref))
        if ref.kind != WEIGHT:
            kind = tables.BUFFER
        elif key not in visible or component.adapters.get(key) is False:
            kind = tables.IDLE
        else:
            kind = tables.ADAPTER if key in component.adapters else _kind(ref, tokens)
        fixed = ref.kind != WEIGHT or is_quantised(tensor) or any(k(name) for k in kept)
        shape = shape_of(tensor) if quantizer_of(tensor) else shapes.get(key, tuple(tensor.shape))
        nbytes = sizes[key] if measured else None
        rows[key] = Row(name, shape, kind, tensor.itemsize, fixed, block_of.get(key, -1), nbytes)
    return sorted(rows.values())


def _kind(ref: TensorRef, tokens: set[int]) -> str:
    if id(ref.tensor) in tokens:
        return tables.TOKENS
    if ref.key == "weight" and isinstance(ref.holder, nn.Linear):
        return tables.LINEAR
    is_convolution = ref.key == "weight" and isinstance(
        ref.holder, nn.Conv1d | nn.Conv2d | nn.Conv3d
    )
    return tables.CONVOLUTION if is_convolution else tables.OTHER


def _sizes(
    inventory: Inventory, component: ComponentInventory
) -> tuple[Counter[int], dict[int, tuple[int, ...]]]:
    """Each weight's bytes with its payload and state, and the shapes of released tensors."""
    owners = {
        id(ref.tensor): id(ref.tensor if ref.owner is None else ref.owner)
        for ref in component.refs[::-1]
        if ref.kind != GRADIENT
    }
    tensors = [h.tensor for h in component.refs if id(h.tensor) in owners]
    gone = {inventory.released[id(t)].span for t in tensors if id(t) in inventory.released}
    present = spans.group(
        t for t in tensors if spans.has_bytes(t) and id(t) not in inventory.released
    )
    sizes: Counter[int] = Counter()
    for span in (*present, *gone):
        sizes[owners.get(id(span.first), 0)] += span.nbytes
    return sizes, {id(t): tuple(layout.shape) for span in gone for t, layout in span.members}
