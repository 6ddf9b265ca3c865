"""Finding the folder that diffusers or transformers loaded a model from."""

from __future__ import annotations

import contextlib
from pathlib import Path

from torch import nn

from placement.checkpoints.model_folder import is_hub_id
from placement.errors import PlanError
from placement.formats.files import read_json


def folder_of(model: nn.Module, name: str) -> Path | None:
    """A guess, which the proof of a release confirms. `name` is the component's.

    A model notes the path or the id that it was given, but not the `subfolder`.
    """
    given = str(getattr(getattr(model, "config", None), "_name_or_path", None) or "")
    base = _local_copy(given, name) if given else None
    if base is None:
        return None
    classes = {cls.__name__ for cls in type(model).__mro__}
    others = sorted(file.parent for file in base.glob("*/config.json"))
    model_type = getattr(model.config, "model_type", None)
    of_same_type = []
    for folder in (base / name, base, *others):
        with contextlib.suppress(PlanError):
            config = read_json(folder / "config.json")
            saved_as = [config.get("_class_name"), *(config.get("architectures") or ())]
            if folder == base or not classes.isdisjoint(saved_as):
                return folder
            if model_type and config.get("model_type") == model_type:
                of_same_type.append(folder)
    # An encoder is often saved with a head, under another class than it is loaded as.
    return next(iter(of_same_type), None)


def _local_copy(given: str, name: str) -> Path | None:
    """The folder itself, or the hub's cached copy. Nothing is downloaded."""
    if Path(given).is_dir():
        return Path(given)
    if not is_hub_id(given):
        return None
    from huggingface_hub import try_to_load_from_cache

    for file in (f"{name}/config.json", "config.json", "model_index.json"):
        if isinstance(cached := try_to_load_from_cache(given, file), str):
            return Path(cached).parents[file.count("/")]
    return None
