"""Deriving a component's table from its modules, whether built for the purpose or live."""

from __future__ import annotations

import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import nn

from placement.checkpoints.model_folder import ModelSpec
from placement.estimate.tracing.calls.geometry import geometry
from placement.models import table as kinds
from placement.models.table import LiveFacts, Row, Stored, Table
from placement.plan.parameters import original_name
from placement.plan.quantization import FP8, NF4
from placement.runtime.libraries import peft, subclasses
from placement.runtime.libraries.quantizers.packed import PackedWeight
from placement.runtime.libraries.quantizers.registry import is_quantized, quantizer_of
from placement.runtime.libraries.torch_parallel import is_dtensor
from placement.runtime.memory import spans
from placement.runtime.modules.blocks import find_blocks, streamable_by_block
from placement.runtime.modules.build import build
from placement.runtime.modules.inventory import ComponentInventory, Inventory, TensorRef, scan
from placement.runtime.modules.selectors import LiveParameters


@contextlib.contextmanager
def on_meta() -> Iterator[None]:
    """Some models draw on the host's generator even so, and a dry run must change nothing."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("meta"):
        yield


def describe(spec: ModelSpec) -> Table:
    with on_meta():
        return table_of(build(spec), spec)


def table_of(model: nn.Module, spec: ModelSpec) -> Table:
    component = scan("", [model])
    rows = _rows(Inventory({"": component}, {}, {}), component)
    blocks = len(find_blocks([model]))
    return Table(spec, sorted(rows.values()), blocks, geometry(model), _first_names(component))


def describe_live(
    inventory: Inventory, homes: Mapping[str, torch.device | None]
) -> dict[str, Table]:
    """The table of each live component.

    `homes` has the device of each component whose weights only visit it: they count as there.
    """
    memory = _Memory.of(inventory)
    tables = {}
    for name, component in inventory.components.items():
        root = peft.base_model(component.roots[0])
        tables[name] = Table(
            _spec_of(root) if len(component.roots) == 1 else None,
            _live_rows(inventory, component, memory, homes.get(name)),
            len(find_blocks(component.roots)),
            geometry(root),
            _first_names(component),
            is_prepared=component.is_prepared,
            lora=_lora_layers(root),
            rank=max(peft.ranks(component.modules), default=None),
            quantize=_quantization(component),
        )
    return tables


def _first_names(component: ComponentInventory) -> tuple[str, ...]:
    firsts = component.first_parameters()
    paths = {id(ref.tensor): ref for ref in reversed(component.parameters)}
    return tuple(original_name(component.path(paths[key])) for key in paths if key in firsts)


def _spec_of(root: Any) -> ModelSpec | None:
    for cls in type(root).__mro__:
        library = cls.__module__.partition(".")[0]
        if library in ("diffusers", "transformers") and hasattr(root, "config"):
            config = root.config.to_dict() if library == "transformers" else dict(root.config)
            plain = json.loads(json.dumps(config, default=str))
            unused = ("quantization_config", "dtype")
            kept = {k: v for k, v in plain.items() if k[0] != "_" and k not in unused}
            return ModelSpec(library, cls.__name__, kept)
    return None


def _lora_layers(root: nn.Module) -> tuple[str, ...]:
    return tuple(original_name(path) for path, layer in root.named_modules() if peft.ranks([layer]))


def _quantization(component: ComponentInventory) -> str | None:
    for ref in component.parameters:
        if isinstance(ref.tensor, PackedWeight):  # Its layer allocates as a plain one does.
            return None
        if is_dtensor(ref.tensor) and hasattr(ref.tensor, "quant_state"):
            return NF4
        if quantizer := quantizer_of(ref.tensor):
            return quantizer.method_of(ref.tensor)
        if is_quantized(ref.tensor) and ref.tensor.is_floating_point():
            return FP8  # Plain fp8 storage, which is cast to a copy layer by layer.
    return None


def _rows(inventory: Inventory, component: ComponentInventory) -> dict[int, Row]:
    """A row for each parameter, buffer and attribute, by the id of its tensor."""
    parameters = LiveParameters(component)
    blocks = streamable_by_block(inventory, component)
    block_of = {id(t): index for index, (_, tensors) in enumerate(blocks) for t in tensors}
    rows: dict[int, Row] = {}
    for ref in component.refs:
        tensor, key = ref.tensor, id(ref.tensor)
        if ref.owner is not None or key in rows:
            continue
        name = original_name(component.path(ref))
        rows[key] = Row(
            name,
            _shape(inventory, tensor),
            _kind(ref, parameters),
            tensor.itemsize,
            kept=key in parameters.kept_in_fp32 or key not in parameters.castable,
            block=block_of.get(key, -1),
            aliases=tuple(other for other in parameters.names.get(key, ()) if other != name),
            kept_from_fp16=key in parameters.kept_from_fp16,
            stored=_stored(inventory, tensor) if isinstance(tensor, PackedWeight) else None,
        )
    return rows


def _stored(inventory: Inventory, weight: PackedWeight) -> Stored:
    parts = [part for _, part in subclasses.payload(weight)]
    nbytes = sum(math.prod(_shape(inventory, part)) * part.itemsize for part in parts)
    return Stored(weight.form.packing, nbytes)


def _shape(inventory: Inventory, tensor: torch.Tensor) -> tuple[int, ...]:
    if is_dtensor(tensor):  # A table has the whole model, and the plan says what is sharded.
        return tuple(getattr(tensor, "quant_state", tensor).shape)
    if quantizer := quantizer_of(tensor):
        shape = quantizer.shape_of(tensor)
        if shape != (0,):
            return shape
    if id(tensor) in inventory.released:
        members = inventory.released[id(tensor)].span.members
        return next(tuple(layout.shape) for member, layout in members if member is tensor)
    return tuple(tensor.shape)


def _kind(ref: TensorRef, parameters: LiveParameters) -> str:
    key = id(ref.tensor)
    if ref.kind != "weight":
        return kinds.BUFFER
    if key in parameters.adapters:
        return kinds.ADAPTER if parameters.adapters[key] else kinds.INACTIVE_ADAPTER
    if key in parameters.token_tables:
        return kinds.TOKENS
    if ref.key == "weight" and isinstance(ref.holder, nn.Linear):
        return kinds.LINEAR
    if ref.key == "weight" and isinstance(ref.holder, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return kinds.CONVOLUTION
    return kinds.OTHER


@attrs.frozen
class _Memory:
    """Which weights lie over the same bytes, across all components, and how many bytes those are.

    A weight's payload and quantisation state count as its own.
    """

    first: Mapping[int, int]
    """For the id of each weight, that of the first weight over the same bytes."""
    nbytes: Mapping[int, int]
    """By the id of that first weight."""

    @classmethod
    def of(cls, inventory: Inventory) -> _Memory:
        weight_of: dict[int, int] = {}
        present, released = [], set()
        for component in inventory.components.values():
            for ref in component.refs:
                if ref.kind == "gradient":
                    continue
                weight_of.setdefault(id(ref.tensor), id(ref.weight))
                if id(ref.tensor) in inventory.released:
                    released.add(inventory.released[id(ref.tensor)].span)
                elif spans.has_bytes(ref.tensor):
                    present.append(ref.tensor)
        first: dict[int, int] = {}
        nbytes: Counter[int] = Counter()
        for span in (*spans.group(present), *released):
            weights = [weight_of[id(t)] for t, _ in span.members if id(t) in weight_of]
            leader = first.get(weights[0], weights[0])
            first.update(dict.fromkeys(weights, leader))
            nbytes[leader] += span.nbytes
        for component in inventory.components.values():
            for shard in component.shards:
                nbytes[id(shard.weight)] += shard.weight.nbytes - shard.padded.nbytes
        return cls(first, nbytes)


def _live_rows(
    inventory: Inventory, component: ComponentInventory, memory: _Memory, home: torch.device | None
) -> list[Row]:
    tensors = {id(ref.tensor): ref.tensor for ref in component.refs}
    parameters = LiveParameters(component)
    rows = []
    for key, row in _rows(inventory, component).items():
        tensor, first = tensors[key], memory.first.get(key, key)
        facts = LiveFacts(
            key=key,
            memory=first,
            nbytes=memory.nbytes[first],
            place=str(home or inventory.place(tensor)),
            requires_grad=tensor.requires_grad,
            visible=key in parameters.visible,
            quantized=is_quantized(tensor),
            is_adapter_bias=key in parameters.adapter_biases,
        )
        rows.append(row._replace(live=facts))
    return sorted(rows)
