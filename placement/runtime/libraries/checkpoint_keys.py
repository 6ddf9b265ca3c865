"""What diffusers and transformers do to a checkpoint's tensors: rename, convert or ignore them."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import torch
from torch import nn

from placement.runtime.libraries.huggingface import transformers_model

# Older releases saved these tables, which every model now computes.
_COMPUTED = (r"(^|\.)position_ids$", r"rotary_emb\.inv_freq$")


def current_keys(root: Any, keys: Collection[str]) -> dict[str, str]:
    """Map today's name of each checkpoint key to the key, as the model's own loader would."""
    renamed = {key: key for key in keys}
    model = transformers_model(root)
    if hasattr(root, "_fix_state_dict_keys_on_load"):
        root._fix_state_dict_keys_on_load(renamed)
    elif hasattr(root, "_convert_deprecated_attention_blocks"):  # Its name in diffusers 0.32.
        root._convert_deprecated_attention_blocks(renamed)
    elif _is_version_4(model):
        patterns = model._checkpoint_conversion_mapping
        renamed = {new: old for old, new in model._get_key_renaming_mapping(keys, patterns).items()}
    elif model is not None:
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        renamings, _ = _rules(model)
        in_order = sorted(keys, key=dot_natural_key)  # Some rules depend on the keys before.
        renamed = {rename_source_key(key, renamings, [])[0]: key for key in in_order}
    return _across_heads(model, renamed) | renamed


def _is_version_4(model: Any) -> bool:
    return hasattr(model, "_get_key_renaming_mapping")


def _rules(model: Any) -> tuple[list[Any], list[Any]]:
    """transformers' renamings and converters for a model."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, WeightConverter)]


def _across_heads(model: Any, keys: Mapping[str, str]) -> dict[str, str]:
    """transformers loads a bare model from the checkpoint of one with a head, and the reverse.

    The one with the head has the bare one as a child, whose name prefixes its keys.
    """
    child = getattr(model, "base_model_prefix", None)
    if not child:
        return {}
    if hasattr(model, child):
        return {f"{child}.{name}": key for name, key in keys.items()}
    return {name.removeprefix(f"{child}."): key for name, key in keys.items()}


def ignored_by(root: nn.Module) -> re.Pattern[str]:
    """Matches the keys that a model's own loader drops without a word."""
    patterns = set(_COMPUTED)
    for module in root.modules():
        patterns.update(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())
    return re.compile("|".join(f"(?:{pattern})" for pattern in sorted(patterns)))


@attrs.frozen(eq=False)
class Conversion:
    """One use of a converter, such as stacking the experts of one layer."""

    converter: Any
    model: Any
    """A twin of the model, on the meta device."""
    target: str
    """The name of the first weight that it gives."""
    sources: dict[str, str] = attrs.field(factory=dict)
    """Each key that it takes, in order, with the converter's pattern that matched it."""

    def run(self, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        """The weights by name, from the tensors that `read` gives for the keys."""
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.sources.items():
            converter.add_tensor(self.target, key, pattern, functools.partial(read, key))
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}


class Converters:
    """transformers' rules for a model whose weights are laid out otherwise than in its files.

    It keeps no reference to the model. Some rules look at a weight's name or shape, which adapters
    and quantisation change, so they are shown a twin that has no memory.
    """

    def __init__(self, model: Any) -> None:
        self._class, self._config = type(model), model.config
        self._rules = _rules(model)

    @classmethod
    def of(cls, root: nn.Module) -> Converters | None:
        model = transformers_model(root)
        if model is None or _is_version_4(model):
            return None
        found = cls(model)
        return found if found._rules[1] else None

    @functools.cached_property
    def _twin(self) -> Any:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return self._class(copy.deepcopy(self._config))

    def conversions(self, keys: Collection[str]) -> list[Conversion]:
        """What transformers would convert in a checkpoint with these keys."""
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        renamings, converters = copy.deepcopy(self._rules)
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        weights, prefix = self._twin.state_dict(), self._twin.base_model_prefix
        found: dict[str, Conversion] = {}
        for key in sorted(keys, key=dot_natural_key):
            target, pattern = rename_source_key(key, renamings, converters, prefix, weights)
            if pattern is not None and target in weights:
                if target not in found:
                    found[target] = Conversion(by_pattern[pattern], self._twin, target)
                found[target].sources[key] = pattern
        return list(found.values())
