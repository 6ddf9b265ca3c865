"""A component's table: its tensors by name and shape, and the sizes that it can run at."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from placement.policy.model_folder import ModelSpec

LINEAR, CONVOLUTION, TOKENS, OTHER = "linear", "convolution", "tokens", "other"
BUFFER, ADAPTER, IDLE = "buffer", "adapter", "idle"


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: str
    """`idle` is a parameter that never learns: an inactive adapter, or a hidden one."""
    itemsize: int
    kept: bool
    """Whether it is never cast."""
    block: int
    """The index of its block, or -1 where it cannot be streamed."""
    nbytes: int | None = None
    """Known for live tensors, which are already cast and quantised."""


@attrs.frozen(kw_only=True)
class Geometry:
    """How pixels, frames and captions become the sizes that a component sees."""

    scale: int = 1
    """A VAE's pixels per latent cell, or the latent cells per side of a denoiser's patch."""
    cell: int = 1
    """Latent cells per side of the coarsest grid."""
    frame_scale: int = 1
    video: bool = False
    native: int | None = None
    """The usual side, in latent cells."""
    max_side: int | None = None
    tokens: int | None = None
    """A denoiser's usual caption length, or the most that an encoder takes."""
    extra_tokens: int = 0
    guided_batch: int = 1
    """How many samples go through a denoiser at once for one guided image."""


@attrs.frozen(eq=False)
class Table:
    spec: ModelSpec | None
    rows: Sequence[Row]
    blocks: int
    geometry: Geometry
    terms: dict[str, Any] = attrs.field(factory=dict)
    """Traced activations, by the key of their run."""
    lora: tuple[str, ...] = ()
    """The targets of the LoRA that a live component already has."""
    rank: int | None = None
    quantize: str | None = None

    def to_json(self) -> dict[str, Any]:
        """Rows that differ only in the numbers in their names are stored once."""
        groups: dict[tuple[Any, ...], list[list[int]]] = {}
        for row in self.rows:
            numbers = [int(part) for part in re.findall(_NUMBER, row.name)]
            key = (re.sub(_NUMBER, "{}", row.name), row.shape, row.kind, row.itemsize, row.kept)
            groups.setdefault(key, []).append([row.block, *numbers])
        rows = [[key[0], list(key[1]), *key[2:], places] for key, places in groups.items()]
        geometry = attrs.asdict(self.geometry)
        return {"blocks": self.blocks, "geometry": geometry, "rows": rows, "terms": self.terms}

    @classmethod
    def from_json(cls, spec: ModelSpec, data: Mapping[str, Any]) -> Table:
        rows = [
            Row(pattern.format(*numbers), tuple(shape), kind, itemsize, kept, block)
            for pattern, shape, kind, itemsize, kept, places in data["rows"]
            for block, *numbers in places
        ]
        return cls(spec, rows, data["blocks"], Geometry(**data["geometry"]), data["terms"])


_NUMBER = r"(?<=\.)(?:0|[1-9]\d*)(?=\.)"
