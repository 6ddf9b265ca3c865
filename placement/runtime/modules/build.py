"""Building diffusers and transformers models with no weights."""

from __future__ import annotations

import importlib
import threading
from importlib import metadata
from typing import Any

import torch
from torch import nn

from placement.checkpoints.model_folder import ModelClass, ModelSpec
from placement.errors import PlanError, first_line, quote


def _import_class(library: str, name: str) -> Any:
    """Only the two libraries' own classes are run."""
    if library not in ("diffusers", "transformers"):
        library = f"diffusers.pipelines.{library}"
    try:
        return getattr(importlib.import_module(library), name)
    except (ImportError, AttributeError):
        package = library.partition(".")[0]
        installed = f"{package} {metadata.version(package)}"
        raise PlanError(
            f"{quote(library)} has no class {quote(name)}. Upgrade from {installed}."
        ) from None


def config_for(model: ModelClass, config: dict[str, Any]) -> dict[str, Any] | None:
    """The config, or the part of it, that describes a class of transformers. Else `None`.

    A whole CLIP's config has that of its text encoder in it.
    """
    config_class = getattr(_import_class(*model), "config_class", None)
    if config_class is None:
        return None
    for part in (config, *config.values()):
        if isinstance(part, dict) and part.get("model_type") == config_class.model_type:
            return part
    return config.get(config_class.base_config_key)


def build(spec: ModelSpec) -> nn.Module:
    """Build on the current default device."""
    library, name, config = spec
    cls = _import_class(library, name)
    try:
        if hasattr(cls, "config_class"):
            config = config_for(ModelClass(library, name), config) or config
            model: nn.Module = cls(cls.config_class.from_dict(dict(config)))
        else:
            model = cls.from_config(dict(config))
    except Exception as error:
        raise PlanError(f"its config does not build a {name}: {first_line(error)}") from None
    return model.eval()


def build_empty(spec: ModelSpec) -> nn.Module:
    """Parameters go to the meta device. Buffers and tables are computed, as no file has them."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    with hook, torch.random.fork_rng(devices=[]):
        return build(spec)
