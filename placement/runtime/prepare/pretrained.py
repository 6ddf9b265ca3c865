"""Components that start out released, and are loaded when a phase first needs them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import nn

from placement.errors import PlanError, StateError
from placement.policy import model_folder
from placement.policy.formats.files import read_json
from placement.runtime.libraries import huggingface
from placement.runtime.loading.recipes import KeyMatcher, Recipe, WeightSource
from placement.runtime.loading.released import ReleasedSpan, add_guards
from placement.runtime.loading.weight_files import weight_names
from placement.runtime.memory import spans
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.build import build_empty
from placement.runtime.modules.inventory import BUFFER, ComponentInventory, scan


def build_components(
    model: str, variant: str | None, skipped: Collection[str]
) -> tuple[dict[str, nn.Module], dict[str, WeightSource]]:
    """Every component with its parameters on the meta device, and its loader."""
    folder = model_folder.find_folder(model)
    found = model_folder.read_specs(folder)
    specs = {name: spec for name, spec in found.items() if name not in skipped}
    if not Path(model).expanduser().is_dir():
        model_folder.download(model, _hub_files(model, list(specs), variant))
    for name, spec in specs.items():
        if "quantization_config" in spec.config:
            raise PlanError(
                f"{name!r} was saved quantised. Load it yourself and pass it in `components`, "
                "or quantise the plain weights in `prepare`."
            )
    modules = {name: build_empty(spec) for name, spec in specs.items()}
    return modules, {name: WeightSource(name, folder / name, variant) for name in specs}


def _hub_files(model: str, names: list[str], variant: str | None) -> list[str]:
    """One format and one variant per component: a repository may hold four copies."""
    from huggingface_hub import list_repo_files

    present = set(list_repo_files(model))
    patterns = []
    for name in names:
        choices = [*weight_names(variant), *weight_names(None)]
        main = next((file for file in choices if f"{name}/{file}" in present), choices[0])
        patterns.append(f"{name}/{main}")
        if main.endswith(".json"):
            index = model_folder.download(model, patterns[-1:]) / name / main
            shards = read_json(index).get("weight_map", {}).values()
            patterns += [f"{name}/{shard}" for shard in set(shards)]
    return patterns


def start_released(
    component: ComponentInventory, source: WeightSource, dtypes: Mapping[int, torch.dtype]
) -> None:
    """Replace the meta parameters by released ones, in the plan's dtypes or else the file's."""
    checkpoint = source.open()
    keys = KeyMatcher(component, checkpoint)
    kept = huggingface.kept_in_fp32(component.roots[0])
    records: dict[int, ReleasedSpan] = {}
    buffers = [ref for ref in component.others if ref.kind == BUFFER and keys.find(ref)]
    for ref in (*component.parameters, *buffers):
        old = ref.tensor
        if id(old) not in records:
            key = keys.require(ref)
            entry = checkpoint.entries[key]
            if entry.shape != tuple(old.shape):
                raise StateError(f"{entry.source}: {key!r} does not fit the component's config.")
            as_built = ref.kind == BUFFER or kept(component.path(ref))
            dtype = dtypes.get(id(old), old.dtype if as_built else entry.dtype)
            new = torch.empty(0, dtype=dtype, device=CPU)
            if ref.kind != BUFFER:
                new = nn.Parameter(new, old.requires_grad)
                vars(new).update(vars(old))
            layout = spans.Layout.of(torch.empty(old.shape, dtype=dtype, device="meta"))
            span = spans.Span([(new, layout)], old.numel() * dtype.itemsize)
            recipe = Recipe(source, ref._replace(tensor=new), key)
            records[id(old)] = ReleasedSpan(span, recipe, new, layout, None, gone=True)
        ref.slots[ref.key] = records[id(old)].leaf
    fresh = scan(component.name, component.roots)
    add_guards([fresh], list(records.values()))
