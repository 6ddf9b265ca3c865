"""How a checkpoint stores its weights: plainly, in fp8 with or without scales, or in GGUF's blocks.

The loader and the dry run both ask here. A dtype is a name, as in `StoredTensor`.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from placement.errors import StateError, quote

Outlines = Mapping[str, tuple[str, tuple[int, ...]]]
"""The dtype and the shape of each tensor, by its key."""

SCALES = ("scale_weight", "weight_scale")
"""ComfyUI's older and newer name for what a layer's `weight` is to be multiplied by."""
_REMARKS = ("scale_input", "input_scale", "comfy_quant")
"""These serve only kernels that also round a layer's input to fp8."""
_MARKER = "scaled_fp8"
_PLAIN_FLOATS = ("float16", "bfloat16", "float32", "float64")
_OTHER_PACKINGS = {
    r"\.quant_state\.bitsandbytes__|\.SCB$": "bitsandbytes' nf4 or int8",
    r"\.weight_scale_2$": "nvfp4",
    r"\.(weight_)?scale_inv$": "fp8 with a scale for each tile",
    r"\.qweight$|\.weight_packed$": "4-bit integers (SVDQuant, GPTQ or AWQ)",
    r"\.weight\._data": "optimum-quanto's format",
    r"\._weight_qdata$": "torchao's format",
}


def is_fp8(dtype: str) -> bool:
    return dtype.startswith("float8")


def is_gguf(dtype: str) -> bool:
    return dtype[0].isupper()


def is_packed(dtype: str) -> bool:
    """Whether a layer cannot compute with it until it has been unpacked."""
    return is_fp8(dtype) or is_gguf(dtype)


def find_scales(tensors: Outlines) -> dict[str, str]:
    """The key of each weight's scale, where it has one for the whole or one for each row."""
    found = {}
    for key, (dtype, shape) in tensors.items():
        layer, _, name = key.rpartition(".")
        weight = f"{layer}.weight"
        if name not in SCALES or weight not in tensors:
            continue
        weight_dtype, weight_shape = tensors[weight]
        count = math.prod(shape)
        fits = count == 1 or (count,) == shape[:1] == weight_shape[:1]
        if fits and dtype in _PLAIN_FLOATS and "float" in weight_dtype:
            found[weight] = key
    return found


def sidecars(keys: Iterable[str], scales: Mapping[str, str]) -> set[str]:
    """The keys that only say how other tensors are packed. `scales` is from `find_scales`."""
    found = set(scales.values())
    for key in keys:
        layer, _, name = key.rpartition(".")
        if name == _MARKER or (name in _REMARKS and f"{layer}.weight" in scales):
            found.add(key)
    return found


def refuse_other_packings(label: str, tensors: Outlines) -> None:
    """Raise if any weight is quantised in a way that we cannot unpack."""
    known = find_scales(tensors)
    for key in tensors:
        layer, _, name = key.rpartition(".")
        weight = f"{layer}.weight"
        packing = next((what for end, what in _OTHER_PACKINGS.items() if re.search(end, key)), None)
        is_strange_scale = name in SCALES and weight in tensors and known.get(weight) != key
        if is_strange_scale and f"{layer}.weight_scale_2" not in tensors:
            packing = f"{tensors[weight][0]} with scales of shape {list(tensors[key][1])}"
        if packing:
            raise StateError(
                f"{label}: is quantised as {packing}, which cannot be read (see {quote(key)}). "
                "Give a checkpoint in 16 or 32 bits, in plain or scaled fp8, or in GGUF."
            )


def usual_dtype(tensors: Outlines) -> str:
    """That of most values which are not packed. A packed weight computes in it by default."""
    counts: Counter[str] = Counter()
    for dtype, shape in tensors.values():
        if dtype in _PLAIN_FLOATS:
            counts[dtype] += math.prod(shape)
    return max(counts, key=counts.__getitem__, default="float32")
