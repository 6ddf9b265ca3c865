"""Building the components of a folder or a hub id with no weights, and finding their files."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from placement.checkpoints import model_folder
from placement.checkpoints.model_folder import Hub, ModelClass, ModelFolder, ModelSpec
from placement.errors import PlanError, quote, unknown
from placement.formats.files import read_json
from placement.plan.roles import Roles
from placement.runtime.libraries import huggingface
from placement.runtime.loading import weight_files
from placement.runtime.loading.recipes import WeightSource, loaders_by_name
from placement.runtime.loading.weight_files import Loader
from placement.runtime.modules.build import build_empty, config_for
from placement.runtime.modules.components import modules_in


def build_components(
    model: str,
    variant: str | None,
    own: Mapping[str, Any],
    hub: Hub,
    loaders: Mapping[str, Loader],
    roles: Roles,
) -> tuple[dict[str, nn.Module], dict[str, WeightSource]]:
    """Every component with its parameters on the meta device, and its loader.

    `own` has what the user gives in the place of the folder's components, or beside them.
    """
    folder = ModelFolder(model, hub=hub)
    replaced = _replaced(folder, own, loaders, roles)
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
    folder: ModelFolder, own: Mapping[str, Any], loaders: Mapping[str, Loader], roles: Roles
) -> dict[str, WeightSource]:
    """The source of each of the folder's components that `loaders` gives other weights."""
    built = [name for name in folder.classes if name not in own]
    names = [*built, *(name for name in own if modules_in(own[name]))]
    given = loaders_by_name(loaders, names, roles)
    for name in given.keys() - {*built, *own}:
        # It could be for a component that is added later. But if it was meant for one that is
        # here, the run would start from the folder's weights in silence.
        if siblings := roles.addressed(str(roles.of(name)), built):
            raise PlanError(unknown("component", name, siblings, " in loaders"))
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
    if set(weight_files.weight_names(variant)).isdisjoint(names):
        variants = ", ".join(weight_files.variants_in(names))
        found = f"It has: {variants}" if variants else "It has no variants"
        raise PlanError(f"{quote(folder.model)} has no variant {quote(variant)}. {found}.")


def _weight_files(
    folder: ModelFolder, prefix: str, files: list[str], source: WeightSource
) -> list[str]:
    """One format and one variant of a component: a repository may hold four copies."""
    main: str | None = Path(str(source.loader)).name
    if main not in files:
        main = weight_files.preferred_weights(files, source.variant, source.library)
    if main is None:
        return []
    if not main.endswith(".json"):
        return [prefix + main]
    folder.fetch([prefix + main])
    shards = read_json(folder.path / prefix / main).get("weight_map", {}).values()
    return [prefix + shard for shard in sorted(set(shards))]
