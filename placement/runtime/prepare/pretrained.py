"""Building the components of a model with no weights, and finding their files."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from placement.checkpoints import model_folder, weight_names
from placement.checkpoints.model_folder import Hub, ModelClass, ModelFolder, ModelSpec
from placement.checkpoints.weight_names import is_checkpoint
from placement.errors import PlanError, quote, unknown
from placement.formats.files import read_json
from placement.models.families import shipped_families
from placement.models.model_files import ModelFile
from placement.plan.config import PlanConfig
from placement.runtime.libraries import huggingface
from placement.runtime.loading.recipes import WeightSource, loaders_by_name
from placement.runtime.loading.weight_files import Loader
from placement.runtime.modules.build import build_empty, config_for
from placement.runtime.modules.components import modules_in
from placement.runtime.prepare import shipped
from placement.runtime.prepare.missing_parts import drop_missing_parts

Built = tuple[dict[str, nn.Module], dict[str, WeightSource]]


def build_components(
    model: str,
    variant: str | None,
    own: Mapping[str, Any],
    hub: Hub,
    loaders: Mapping[str, Loader],
    plan: PlanConfig,
) -> Built:
    """Every component with its parameters on the meta device, and its loader.

    `own` has what the user gives in the place of the model's components, or beside them.
    """
    model_file = shipped.model_file_of(model, plan)
    family = None if os.path.isdir(model) else shipped_families().get(model.lower())
    if model_file and is_checkpoint(model):
        family = model_file[1].family
    if family:
        replaced = _replaced(family.in_pipeline, own, loaders, plan, model_file)
        modules, sources = _from_files(shipped.specs_for(family, replaced, own), replaced)
    else:
        folder = ModelFolder(model, shipped_families(), hub)
        if model_file:
            shipped.require_same_denoiser(*model_file, folder)
        replaced = _replaced(folder.classes, own, loaders, plan, model_file)
        modules, sources = _from_folder(folder, variant, own, replaced)
    for name in replaced.keys() & modules:
        drop_missing_parts(modules[name], sources[name])
    return modules, sources


def _from_files(specs: Mapping[str, ModelSpec], replaced: Mapping[str, WeightSource]) -> Built:
    modules, sources = {}, {}
    for name in sorted(specs):
        spec, source = specs[name], replaced[name]
        home, spec = _config_beside(source.loader, ModelClass(*spec[:2])) or (None, spec)
        modules[name] = _build(name, spec)
        sources[name] = _as_configured(source, spec).for_model(modules[name])
        if home is not None:
            huggingface.load_generation_config(modules[name], home)
    return modules, sources


def _from_folder(
    folder: ModelFolder,
    variant: str | None,
    own: Mapping[str, Any],
    replaced: Mapping[str, WeightSource],
) -> Built:
    specs: dict[str, ModelSpec] = {}
    homes: dict[str, Path] = {}  # The folder of each config that a loader brings.
    for name, source in replaced.items():
        if brought := _config_beside(source.loader, folder.classes[name]):
            homes[name], specs[name] = brought
    specs |= folder.specs(skipped=[*own, *homes])
    modules = {name: _build(name, specs[name]) for name in sorted(specs)}

    present = folder.files()
    if variant and specs.keys() - replaced.keys():
        _require_variant(folder, variant, present)
    sources, wanted = {}, []
    for name, module in modules.items():
        prefix = folder.prefix(name)
        files = _names_in(prefix, present)
        if name not in homes and huggingface.GENERATION_CONFIG in files:
            wanted.append(prefix + huggingface.GENERATION_CONFIG)
        source = replaced.get(name) or WeightSource(
            name, folder.path / prefix, variant, is_own=True
        )
        source = sources[name] = _as_configured(source, specs[name]).for_model(module)
        if source.is_own:
            wanted += _weight_files(folder, prefix, files, source)
    folder.fetch(wanted)
    for name, module in modules.items():
        huggingface.load_generation_config(
            module, homes.get(name, folder.path / folder.prefix(name))
        )
    return modules, sources


def _replaced(
    listed: Collection[str],
    own: Mapping[str, Any],
    loaders: Mapping[str, Loader],
    plan: PlanConfig,
    model_file: tuple[str, ModelFile] | None,
) -> dict[str, WeightSource]:
    """The source of each of the model's components that has other weights than its own.

    A loader comes before the plan's `files`, and those before a checkpoint as the model.
    """
    built, roles = [name for name in listed if name not in own], plan.roles
    names = [*built, *(name for name in own if modules_in(own[name]))]
    given = loaders_by_name(loaders, names, roles)
    for name in given.keys() - {*built, *own}:
        # It could be for a component that is added later. But if it was meant for one that is
        # here, the run would start from the folder's weights in silence.
        if siblings := roles.addressed(str(roles.of(name)), built):
            raise PlanError(unknown("component", name, siblings, " in loaders"))
    files = plan.keys_of_files(list(dict.fromkeys([*listed, *own])))
    given = {name: plan.files[key] for name, key in files.items()} | given
    if model_file:
        given |= shipped.held_by(*model_file, [name for name in built if name not in given])
    return {name: WeightSource(name, given[name]) for name in built if name in given}


def _config_beside(loader: Loader, listed: ModelClass) -> tuple[Path, ModelSpec] | None:
    """The config that a loader brings for a component of the `listed` class, and its folder."""
    if callable(loader) or not Path(loader).exists():
        return None
    is_folder = Path(loader).is_dir()
    home = Path(loader) if is_folder else Path(loader).parent
    if not (home / model_folder.CONFIG).is_file():
        return None
    config = read_json(home / model_folder.CONFIG)
    # An encoder is often saved with a head, under another class than the pipeline loads it as.
    if config_for(listed, config) is not None:
        return home, ModelSpec(*listed, config)
    saved = model_folder.saved_class(config)
    if saved is None:
        return None
    # A file may lie beside the config of another model. Any two encoders have one usual name.
    is_same_kind = saved.library == "diffusers" and saved.usual_name == listed.usual_name
    return (home, ModelSpec(*saved, config)) if is_folder or is_same_kind else None


def _build(name: str, spec: ModelSpec) -> nn.Module:
    if spec.config.get("quantization_config"):
        raise PlanError(
            f"{name!r} was saved quantised. Load it yourself and pass it in `components`, "
            "or quantise the plain weights in `prepare`."
        )
    return build_empty(spec)


def _as_configured(source: WeightSource, spec: ModelSpec) -> WeightSource:
    """transformers lets a config name its weights' file, and adds any adapter in the folder."""
    if callable(source.loader) or spec.library != "transformers":
        return source
    home = Path(source.loader)
    if (home / "adapter_config.json").is_file():
        raise PlanError(
            f"{home}: holds an adapter, which {source.name!r} would lack. Name the file of the "
            "base weights in `loaders`, and load the adapter in `prepare`."
        )
    if (file := spec.config.get("transformers_weights")) and home.is_dir():
        return attrs.evolve(source, loader=home / Path(file).name)
    return source


def _names_in(prefix: str, present: Collection[str]) -> list[str]:
    names = [file.removeprefix(prefix) for file in present if file.startswith(prefix)]
    return [name for name in names if "/" not in name]


def _require_variant(folder: ModelFolder, variant: str, present: Collection[str]) -> None:
    """A component that lacks the variant falls back on its plain weights, unless all lack it."""
    names = []
    for component in folder.classes:
        names += _names_in(folder.prefix(component), present)
    if set(weight_names.weight_names(variant)).isdisjoint(names):
        variants = ", ".join(weight_names.variants_in(names))
        found = f"It has: {variants}" if variants else "It has no variants"
        raise PlanError(f"{quote(folder.model)} has no variant {quote(variant)}. {found}.")


def _weight_files(
    folder: ModelFolder, prefix: str, files: list[str], source: WeightSource
) -> list[str]:
    """One format and one variant of a component: a repository may hold four copies."""
    main: str | None = Path(str(source.loader)).name
    if main not in files:
        main = weight_names.preferred_weights(files, source.variant, source.library)
    if main is None:
        return []
    if not main.endswith(".json"):
        return [prefix + main]
    folder.fetch([prefix + main])
    shards = read_json(folder.path / prefix / main).get("weight_map", {}).values()
    return [prefix + shard for shard in sorted(set(shards))]
