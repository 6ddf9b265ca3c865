"""diffusers and transformers: embeddings, memos, switches and kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import nn

GENERATION_CONFIG = "generation_config.json"


def token_embedding(root: Any) -> nn.Module | None:
    """The layer whose rows are a text encoder's tokens."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        layer: nn.Module | None = root.get_input_embeddings()
        return layer
    return next((module for module in root.modules() if isinstance(module, nn.Embedding)), None)


def kept_in_fp32(root: nn.Module, under_fp16: bool) -> Callable[[str], bool]:
    """A test of whether the model's own loader leaves the parameter of this name in fp32.

    diffusers honours `_keep_in_fp32_modules` under any dtype. transformers does so under fp16 only,
    and has a strict list for what bf16 must not round either.
    """
    parts: set[str] = set()
    for module in root.modules():
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            names = vars(module).get(attribute) or getattr(type(module), attribute, None)
            if names and (under_fp16 or "strict" in attribute or not is_transformers(module)):
                parts.update(f".{name}." for name in names)
    return lambda name: any(part in f".{name}." for part in parts)


def memo_clearers(cls: type) -> tuple[Callable[[], None], ...]:
    """The `cache_clear` of each memoised method: Qwen-Image's hold rotary tables per device."""
    found = []
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        for method in vars(base).values():
            candidates = [method]
            for cell in getattr(method, "__closure__", None) or ():
                with contextlib.suppress(ValueError):
                    candidates.append(cell.cell_contents)
            found += [c.cache_clear for c in candidates if hasattr(type(c), "cache_clear")]
    return tuple(found)


def is_model_helper(value: object) -> bool:
    """Whether this is a plain object of a diffusers model, which may cache tensors.

    Z-Image keeps its rotary tables in one. Any other object might be the trainer's, with its data.
    """
    is_of_a_model = type(value).__module__.startswith("diffusers.models.")
    return is_of_a_model and hasattr(value, "__dict__") and not isinstance(value, nn.Module)


def is_checkpointed(modules: Iterable[nn.Module]) -> bool | None:
    """Whether checkpointing is on, or `None` if the model has no such switch."""
    key = "gradient_checkpointing"
    flags = [vars(module)[key] for module in modules if key in vars(module)]
    return any(flags) if flags else None


def can_checkpoint(model: Any) -> bool:
    flags = ("_supports_gradient_checkpointing", "supports_gradient_checkpointing")
    return any(getattr(model, flag, False) for flag in flags)


def can_tile(vae: Any) -> bool:
    """Every VAE inherits `enable_tiling`, and it raises in those that have no flag for it."""
    return hasattr(vae, "enable_tiling") and hasattr(vae, "use_tiling")


def is_reentrant(modules: Iterable[nn.Module]) -> bool:
    for module in modules:
        function = vars(module).get("_gradient_checkpointing_func")
        keywords = getattr(function, "keywords", None)
        if vars(module).get("gradient_checkpointing") and keywords is not None:
            return bool(keywords.get("use_reentrant", True))
    return False


def is_transformers(module: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def match_kernels_to_mode(model: Any) -> None:
    """transformers swaps in kernels with or without a backward when `train()` is called."""
    if vars(model).get("_use_kernels"):
        modes = [(module, module.training) for module in model.modules()]
        # A device type that the kernels do not know has none to swap.
        with contextlib.suppress(ValueError):
            model.train(model.training)
        for module, training in modes:
            module.training = training


def transformers_model(root: nn.Module) -> Any:
    """The model of transformers that a component is, or that its wrappers hold. Else `None`."""
    return next(filter(is_transformers, root.modules()), None)


def load_generation_config(model: Any, folder: Path) -> None:
    """An encoder that also writes text has its end-of-text tokens and its sampling there."""
    if is_transformers(model) and model.can_generate() and (folder / GENERATION_CONFIG).is_file():
        from transformers import GenerationConfig

        model.generation_config = GenerationConfig.from_pretrained(folder)
