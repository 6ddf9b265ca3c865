"""The shipped families, as `catalog.json` lists them, and what a pipeline's name says."""

from __future__ import annotations

import copy
import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from placement.checkpoints.model_folder import ModelSpec, read_pipeline
from placement.errors import PlanError
from placement.models.table import Table

TABLES = Path(__file__).with_name("shipped")

# What a pipeline has beside the usual components, and the role whose phases it shares.
EXTRA_ROLES = {
    "connectors": "text_encoder",
    "image_encoder": "text_encoder",
    "movq": "vae",
    "vqvae": "vae",
    "vqgan": "vae",
    "audio_vae": "vae",
    "vocoder": "vae",
}
# These show their encoder a control image at 1024 px. Later pipelines of that denoiser take 384.
CONTROL_TOKENS = {"QwenImageEditPipeline": 1371, "QwenImageEditInpaintPipeline": 1371}


class Family(NamedTuple):
    name: str
    pipeline: str
    """The name of its class in diffusers."""
    hub: tuple[str, ...]
    components: Mapping[str, str]
    """For each component, the name of its spec and of its table."""
    values: Mapping[str, Mapping[str, Any]]
    """For some components, the published config values that the spec lacks. None is a shape."""
    unconfirmed: tuple[str, ...]
    """The components whose configs are known well enough to size them, but not to run them."""

    @property
    def in_pipeline(self) -> dict[str, str]:
        """`components` without a ControlNet, which only some runs add."""
        return {name: key for name, key in self.components.items() if name != "controlnet"}


@functools.cache
def _contents() -> tuple[dict[str, Family], dict[str, ModelSpec]]:
    """A family either names a spec that several share, or gives its own in place."""
    data: dict[str, Any] = json.loads(Path(__file__).with_name("catalog.json").read_bytes())
    specs = {key: ModelSpec(**spec) for key, spec in data["components"].items()}
    found = {}
    for family, entry in data["families"].items():
        keys = {}
        for name, given in entry["components"].items():
            keys[name] = given if isinstance(given, str) else f"{family}-{name}"
            if not isinstance(given, str):
                specs[keys[name]] = ModelSpec(**given)
        values, unconfirmed = entry.get("values", {}), tuple(entry.get("unconfirmed", ()))
        hub = tuple(entry["hub"])
        found[family] = Family(family, entry["pipeline"], hub, keys, values, unconfirmed)
    return found, specs


def shipped_families() -> dict[str, Family]:
    return _contents()[0]


def shipped_specs() -> dict[str, ModelSpec]:
    return _contents()[1]


def exact_specs(family: Family) -> dict[str, ModelSpec]:
    """The spec of each component with its published values, to build a model that will run.

    An unconfirmed component is left out, and so is a ControlNet, which is no part of a pipeline.
    """
    specs = {}
    for name, key in family.in_pipeline.items():
        if name not in family.unconfirmed:
            spec = shipped_specs()[key]
            config = {**spec.config, **family.values.get(name, {})}
            # transformers writes into the nested parts of a config that it is given.
            specs[name] = spec._replace(config=copy.deepcopy(config))
    return specs


@functools.cache
def shipped_table(component: str) -> Table:
    data = json.loads((TABLES / f"{component}.json").read_bytes())
    return Table.from_json(shipped_specs()[component], data)


def find_family(model: str) -> Family | None:
    """By its name, or by a hub id that is not also the path of a folder."""
    families, wanted = shipped_families(), model.lower()
    if wanted in families:
        return families[wanted]
    if os.path.isdir(model):
        return None
    return next((f for f in families.values() if wanted in map(str.lower, f.hub)), None)


def is_edit_pipeline(pipeline: str) -> bool:
    """Only this name tells an edit model from its base, since their configs are the same."""
    return bool(re.search("(?<!Diff)Edit(?![a-z])|Kontext", pipeline))


def pipeline_of(model: str) -> str:
    """The name of its pipeline's class, if that can be told without asking the hub."""
    if family := find_family(model):
        return family.pipeline
    try:
        return read_pipeline(Path(os.path.expanduser(model)))
    except PlanError:
        return ""
