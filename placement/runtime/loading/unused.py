"""The tensors of a checkpoint that a first load would leave out, and whether that matters.

A release needs none of this, since it proves that the checkpoint gives the weights as they are.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from torch import nn

from placement.checkpoints.packings import SCALES, is_fp8
from placement.errors import StateError
from placement.log import logger
from placement.runtime.libraries import checkpoint_keys, huggingface
from placement.runtime.loading.recipes import WeightSource
from placement.runtime.loading.weight_files import StoredWeights

_ADAPTER = re.compile(r"(^|[._])(lora|lycoris|lokr|hada|oft|dora|ia3|modules_to_save)[._]")
_SCALE = re.compile(r"(?<!logit_)scale")


def refuse_unused(
    root: nn.Module,
    source: WeightSource,
    checkpoint: StoredWeights,
    unused: Mapping[str, list[str]],
) -> None:
    """Raise if the model would not be the one that was saved.

    `unused` has each key that the model has no slot for, with the names that it goes by.
    """
    ignored = checkpoint_keys.ignored_by(root)
    has_fp8 = any(is_fp8(entry.stored_as) for entry in checkpoint.entries.values())
    scales, adapters, others, leftovers = [], [], [], []
    for key, names in unused.items():
        if any(map(ignored.search, names)):
            continue
        parent = max((_nearest_module(root, name) for name in names), key=lambda found: found[0])[1]
        is_head = parent in (root, getattr(root, "base_model", root))
        if _ADAPTER.search(key):
            adapters.append(key)
        elif has_fp8 and _SCALE.search(key):
            scales.append(key)
        elif is_head and huggingface.is_transformers(root):
            continue
        elif source.is_own and not _is_layer_or_list(parent):
            # Published models have such remains of their training, and their config is their own.
            leftovers.append(key)
        else:
            others.append(key)
    for keys, way_out in (
        (scales, f"Scales are read only as {' or '.join(SCALES)}, beside a layer's weight."),
        (adapters, "Merge the adapter first, or give the base weights and load it in `prepare`."),
        (others, "Give a checkpoint of this model, or put its own config.json beside it."),
    ):
        if keys:
            raise StateError(f"{_no_place_for(keys, source, checkpoint)}. {way_out}")
    if leftovers:
        logger.warning("%s, as in its own library.", _no_place_for(leftovers, source, checkpoint))


def _nearest_module(root: nn.Module, name: str) -> tuple[int, nn.Module]:
    """How far a tensor's name leads into the model, and the module where it ends."""
    depth, module = 0, root
    for part in name.split(".")[:-1]:
        child = getattr(module, part, None)
        if not isinstance(child, nn.Module):
            break
        depth, module = depth + 1, child
    return depth, module


def _is_layer_or_list(module: nn.Module) -> bool:
    """Another tensor in a layer changes what its weight means, and one in a list is a block."""
    return hasattr(module, "weight") or isinstance(module, nn.ModuleList | nn.Sequential)


def _no_place_for(keys: list[str], source: WeightSource, checkpoint: StoredWeights) -> str:
    first = min(keys)
    more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
    return f"{checkpoint.entries[first].source}: {source.name!r} has no use for {first!r}{more}"
