"""Building the components of a folder or a hub id with no weights, and finding their files."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

from torch import nn

from placement.errors import PlanError, first_line, quote
from placement.log import logger
from placement.policy.formats import model_folder
from placement.policy.formats.files import read_json
from placement.policy.formats.model_folder import Hub
from placement.policy.roles import Roles
from placement.runtime.loading.recipes import WeightSource
from placement.runtime.loading.weight_files import (
    Loader,
    preferred_weights,
    variants_in,
    weight_names,
)
from placement.runtime.modules.build import build_empty


def build_components(
    model: str,
    variant: str | None,
    skipped: Collection[str],
    hub: Hub,
    loaders: Mapping[str, Loader],
    roles: Roles,
) -> tuple[dict[str, nn.Module], dict[str, WeightSource]]:
    """Every component with its parameters on the meta device, and its loader."""
    folder = model_folder.find_folder(model, hub=hub)
    found = model_folder.read_specs(folder)
    specs = {name: spec for name, spec in found.items() if name not in skipped}
    is_local = Path(model).expanduser().is_dir()
    present = _local_files(folder) if is_local else _hub_files(model, folder, hub)
    if variant and specs:
        _require_variant(model, variant, found, present)
    if not is_local:
        folder = model_folder.download(model, _wanted(model, specs, variant, present, hub), hub)
    for name, spec in specs.items():
        if "quantization_config" in spec.config:
            raise PlanError(
                f"{name!r} was saved quantised. Load it yourself and pass it in `components`, "
                "or quantise the plain weights in `prepare`."
            )
    modules = {name: build_empty(spec) for name, spec in specs.items()}
    return modules, {name: WeightSource(name, folder / name, variant) for name in specs}


def _local_files(folder: Path) -> set[str]:
    return {file.relative_to(folder).as_posix() for file in folder.glob("*/*")}


def _hub_files(model: str, cached: Path, hub: Hub) -> set[str]:
    """The files in the repository, or those in the cache if the hub cannot be asked."""
    from huggingface_hub import list_repo_files

    try:
        return set(list_repo_files(model, revision=hub.revision, token=hub.token))
    except Exception as error:
        logger.debug(
            "the hub does not list %r (%s), so the cache is used", model, first_line(error)
        )
        return _local_files(cached)


def _names_in(component: str, present: Collection[str]) -> list[str]:
    prefix = f"{component}/"
    return [file.removeprefix(prefix) for file in present if file.startswith(prefix)]


def _require_variant(
    model: str, variant: str, components: Collection[str], present: Collection[str]
) -> None:
    """A component that lacks the variant falls back on its plain weights, unless all lack it."""
    names = [name for component in components for name in _names_in(component, present)]
    if set(weight_names(variant)).isdisjoint(names):
        variants = ", ".join(variants_in(names))
        found = f"It has: {variants}" if variants else "It has no variants"
        raise PlanError(f"{quote(model)} has no variant {quote(variant)}. {found}.")


def _wanted(
    model: str, names: Collection[str], variant: str | None, present: Collection[str], hub: Hub
) -> list[str]:
    """One format and one variant per component: a repository may hold four copies."""
    patterns = []
    for name in names:
        main = preferred_weights(_names_in(name, present), variant) or weight_names(variant)[0]
        patterns.append(f"{name}/{main}")
        if main.endswith(".json"):
            index = model_folder.download(model, patterns[-1:], hub) / name / main
            shards = read_json(index).get("weight_map", {}).values()
            patterns += [f"{name}/{shard}" for shard in set(shards)]
    return patterns
