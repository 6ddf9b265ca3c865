"""A diffusers folder or hub id: its components' classes and configs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from placement.errors import PlanError, first_line, quote, unknown
from placement.policy.formats.files import read_json


class ModelSpec(NamedTuple):
    """All that is needed to build a component."""

    library: str
    class_name: str
    config: dict[str, Any]


class Hub(NamedTuple):
    """Which revision of a model to take from the hub, and as whom."""

    revision: str | None = None
    token: str | bool | None = None


DEFAULT_HUB = Hub()


def is_hub_id(model: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", model))


def find_folder(model: str, shipped: Iterable[str] = (), hub: Hub = DEFAULT_HUB) -> Path:
    """The folder itself, or the hub's copy of a model's config files."""
    folder = Path(os.path.expanduser(model))
    if os.path.isdir(folder):
        return folder
    if is_hub_id(model):
        return download(model, ["model_index.json", "*/config.json"], hub)
    if shipped and not os.path.exists(folder) and folder.name == model:
        raise PlanError(unknown("model", model, shipped))
    raise PlanError(f"the model {quote(model)} is not a diffusers folder or a hub id.")


def download(model: str, patterns: list[str], hub: Hub) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            model, allow_patterns=patterns, revision=hub.revision, token=hub.token
        )
    except Exception as error:
        raise PlanError(
            f"the model {quote(model)} is not a folder, and the hub did not give it "
            f"({first_line(error)}). Name a local diffusers folder instead."
        ) from None
    return Path(folder)


def read_specs(folder: Path) -> dict[str, ModelSpec]:
    """The components that have a `config.json`. Tokenizers and schedulers have none."""
    if not (folder / "model_index.json").is_file():
        raise PlanError(f"{folder}: has no model_index.json, so it is not a diffusers folder.")
    found = {}
    for name, entry in sorted(read_json(folder / "model_index.json").items()):
        is_class = isinstance(entry, list) and len(entry) == 2 and all(entry)
        config = folder / name / "config.json"
        is_model = name.startswith(("unet", "transformer", "vae", "text_encoder", "controlnet"))
        if is_class and (is_model or (config.is_file() and "tokenizer" not in name)):
            found[name] = ModelSpec(str(entry[0]), str(entry[1]), read_json(config))
    if not found:
        raise PlanError(f"{folder / 'model_index.json'}: names no model.")
    return found


def read_pipeline(folder: Path) -> str:
    """The name of its pipeline's class."""
    return str(read_json(folder / "model_index.json").get("_class_name", ""))
