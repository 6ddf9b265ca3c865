"""llama.cpp's names for a text encoder's weights, and what it does to their values."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import torch

from placement.runtime.libraries.single_file.text_encoders import language_model_prefix
from placement.runtime.libraries.single_file.views import (
    Arranged,
    Converter,
    Layout,
    Renames,
    View,
    renamed,
)

# llama.cpp may reorder or offset any architecture's values and keep the names, so only those are
# read for which it is known what it does.
_UNCHANGED = ("t5", "t5encoder", "qwen2", "qwen2vl", "qwen3", "qwen3vl")
_INTERLEAVED = ("llama", "mistral3")
_NORMS_PLUS_ONE = ("gemma2", "gemma3")


def converters(model: Any, architecture: str | None) -> list[Converter]:
    if architecture not in _UNCHANGED + _INTERLEAVED + _NORMS_PLUS_ONE:
        return []
    return [functools.partial(_convert, model, architecture)]


def _convert(model: Any, architecture: str, layout: Layout) -> Layout:
    config = model.config.get_text_config()
    restored = {}
    for name, weight in layout.items():
        if architecture in _INTERLEAVED and re.fullmatch(r"blk\.\d+\.attn_q\.\w+", name):
            weight = _deinterleaved(weight, config.num_attention_heads)
        elif architecture in _INTERLEAVED and re.fullmatch(r"blk\.\d+\.attn_k\.\w+", name):
            weight = _deinterleaved(weight, config.num_key_value_heads)
        elif architecture in _NORMS_PLUS_ONE and re.fullmatch(r"(blk\..*|output)_norm\.\w+", name):
            weight = weight._replace(finish=_minus_one)
        restored[name] = weight
    return renamed(restored, _renames(model, architecture))


def _renames(model: Any, architecture: str) -> Renames:
    """The first block's names stand for any block's, so that one too many is seen to be a block."""
    import gguf

    by_name = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(by_name[architecture], 1)
    decoder = language_model_prefix(model)
    renames, other_keys_of_blocks = {}, {}
    for key in model.state_dict():
        module = usual = key.rpartition(".")[0]
        if decoder is not None and key.startswith(decoder):
            usual = "model." + module.removeprefix(decoder)
        theirs = names.get_name(usual)
        if theirs is None:
            continue
        pattern = "^" + re.escape(f"{theirs}.").replace(r"\.0\.", r"\.(\d+)\.", 1)
        renames[pattern] = f"{module}.".replace(".0.", r".\1.", 1)
        if ".0." in theirs:
            blocks = re.escape(theirs.partition(".0.")[0])
            other_keys_of_blocks[rf"^{blocks}\."] = module.partition(".0.")[0] + "."
    return [*renames.items(), *other_keys_of_blocks.items()]


def _deinterleaved(weight: Arranged, heads: int) -> Arranged:
    """llama.cpp rotates neighbouring rows of a head together, and transformers its two halves."""
    rows, columns = weight.shape[0], math.prod(weight.shape[1:])
    pairs, remainder = divmod(rows, 2 * heads)
    if remainder:  # It is of another model, and is refused for its shape.
        return weight
    shape = (heads, 2, pairs, columns)
    stride = (2 * pairs * columns, columns, 2 * columns, 1)
    return Arranged(weight.shape, (View(weight.views[0].key, 0, shape, stride),))


def _minus_one(values: torch.Tensor) -> torch.Tensor:
    return values - 1
