"""The LoRA that a workload describes: which layers get one, and the rows that it adds."""

from __future__ import annotations

import re
from collections.abc import Sequence

from placement.models.table import ADAPTER, CONVOLUTION, LINEAR, Row

ATTENTION = (
    *("to_q", "to_k", "to_v", "to_out.0"),
    *("to_qkv_mlp_proj", "to_out"),  # FLUX.2's single blocks, which fuse theirs with the MLP's.
    *("q_proj", "k_proj", "v_proj", "o_proj"),
    # Chroma has an `out_proj` that is no attention's.
    *("self_attn.out_proj", "attn.out_proj", "attention.out_proj"),
    *("q", "k", "v", "o"),
    *("to_kv", "img_qkv_proj", "txt_kv_proj", "img_attn_qkv", "img_attn_proj"),
    # Kandinsky's. Its MLPs have an `out_layer` too.
    *("to_query", "to_key", "to_value", "attn.out_layer", "self_attention.out_layer"),
    *("cross_attention.out_layer", "av_cross_attention.out_layer", "va_cross_attention.out_layer"),
)
NAMED_TARGETS = ("attention", "all-linear")


def lora_layers(rows: Sequence[Row], targets: Sequence[str]) -> list[Row]:
    """The weights of the layers that these targets name, as PEFT matches them."""
    names = [*targets, *ATTENTION] if "attention" in targets else targets
    endings = tuple(f".{name}.weight" for name in names if name not in NAMED_TARGETS)
    found = []
    for row in rows:
        is_named = row.kind in (LINEAR, CONVOLUTION) and f".{row.name}".endswith(endings)
        if is_named or (row.kind == LINEAR and "all-linear" in targets):
            found.append(row)
    return found


def usual_spelling(rows: Sequence[Row], targets: tuple[str, ...]) -> tuple[str, ...]:
    """`attention` or `all-linear` if that names the same layers. A trace may be stored under it."""
    layers = lora_layers(rows, targets)
    for named in NAMED_TARGETS:
        if lora_layers(rows, [named]) == layers:
            return (named,)
    return targets


def as_default_adapter(name: str) -> str:
    """A parameter's name in a traced model, whose adapter is always called `default`."""
    return re.sub(r"(\.lora_[AB])\.[^.]+", r"\1.default", name)


def with_lora(rows: Sequence[Row], targets: Sequence[str], rank: int) -> list[Row]:
    """The rows as they are once PEFT has injected an fp32 LoRA."""
    layers = {row.name.removesuffix(".weight"): row for row in lora_layers(rows, targets)}
    injected = []
    for row in rows:
        layer, _, key = row.name.rpartition(".")
        if layer in layers:
            row = row._replace(aliases=(*row.aliases, f"{layer}.base_layer.{key}"))
        injected.append(row)
    for layer, weight in layers.items():
        outputs, inputs, *kernel = weight.shape
        shapes = {"A": (rank, inputs, *kernel), "B": (outputs, rank, *[1] * len(kernel))}
        for half, shape in shapes.items():
            injected.append(
                Row(f"{layer}.lora_{half}.default.weight", shape, ADAPTER, 4, False, -1)
            )
    return injected
