"""A component's table: its tensors by name and shape, and the sizes that it can run at."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from placement.checkpoints.model_folder import ModelSpec
from placement.checkpoints.packings import is_packed
from placement.models.trace_settings import Trace
from placement.plan.quantization import FP8

# The kinds of row. A convolution's or a linear layer's bias is `OTHER`.
LINEAR, CONVOLUTION, TOKENS, OTHER = "linear", "convolution", "tokens", "other"
BUFFER, ADAPTER, INACTIVE_ADAPTER = "buffer", "adapter", "inactive adapter"
# The kinds of component whose sizes are known. Any other, such as an encoder, has `None`.
DENOISER, VAE, AUDIO, VOCODER = "denoiser", "vae", "audio vae", "vocoder"
AUDIO_FRAMES_PER_SECOND = 25
"""In a sound's latents."""
USUAL_TOKENS = 512
"""The length of a caption, where a model does not have one of its own."""

_NUMBER = r"(?<=\.)(?:0|[1-9]\d*)(?=\.)"


class LiveFacts(NamedTuple):
    """What only a live tensor can say about itself."""

    key: int
    """The same in every component that holds this tensor."""
    memory: int
    """The same for tensors that lie over the same bytes."""
    nbytes: int
    """With its payload and its quantisation state."""
    place: str
    """Where it is now: `cpu`, `released`, or the name of a device."""
    requires_grad: bool
    visible: bool
    quantized: bool
    is_adapter_bias: bool


class Stored(NamedTuple):
    """How a checkpoint has a weight. `dtype` is a name, as in `StoredTensor`."""

    dtype: str
    nbytes: int


class Row(NamedTuple):
    """One parameter or buffer."""

    name: str
    """As it was before any adapter was injected."""
    shape: tuple[int, ...]
    kind: str
    itemsize: int
    kept: bool
    """Whether it keeps its dtype: a buffer does, and what the model always keeps in fp32."""
    block: int
    """The index of its block, or -1 where it cannot be streamed."""
    aliases: tuple[str, ...] = ()
    """Its other names: those of a tie, and those that injecting an adapter gave it."""
    kept_from_fp16: bool = False
    live: LiveFacts | None = None
    stored: Stored | None = None
    """Set where the header of its checkpoint has been read, or it is live and packed."""

    @property
    def is_packed(self) -> bool:
        """Whether it stays in its checkpoint's fp8 or GGUF, unless it learns."""
        is_large = self.kind in (LINEAR, CONVOLUTION, TOKENS)
        return is_large and self.stored is not None and is_packed(self.stored.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def is_quantized_by(self, method: str) -> bool:
        """bitsandbytes' layers come from transformers, which spares what it keeps from fp16."""
        is_spared = self.kept or (self.kept_from_fp16 and method != FP8)
        return self.kind == LINEAR and not is_spared


@attrs.frozen(kw_only=True)
class Geometry:
    """How pixels, frames and captions become the sizes that a component sees."""

    kind: str | None = None
    scale: int = 1
    """A VAE's pixels per latent cell, or the latent cells per side of a denoiser's patch."""
    cell: int = 1
    """Latent cells per side of the coarsest grid."""
    frame_scale: int = 1
    video: bool = False
    channels: int | None = None
    """Those of one latent cell."""
    usual_vae: tuple[int, ...] = attrs.field(default=(8, 4), converter=tuple)
    """The `scale` and `frame_scale` that a denoiser goes by with no VAE beside it, if any."""
    native: int | None = None
    """The usual side, in latent cells."""
    max_side: int | None = None
    tokens: int | None = None
    """A denoiser's usual caption length, or the most that an encoder takes."""
    extra_tokens: int = 0
    """The tokens that a pipeline adds to the caption's."""
    control_tokens: int | None = None
    """If a denoiser takes control images as tokens: what each also adds to the caption."""
    audio_per_frame: float = 0
    """The latent frames of sound that go with one frame of a clip."""
    guided_batch: int = 1
    """How many samples go through it at once for one guided image."""
    tile: int | None = None
    """If a VAE can tile: the longest side, in pixels, that it still takes whole."""

    @property
    def is_of_sound(self) -> bool:
        return self.kind in (AUDIO, VOCODER)

    def __attrs_post_init__(self) -> None:
        for name in ("scale", "cell", "frame_scale", "channels", "native", "max_side", "tokens"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{value!r} is not a size")


@attrs.frozen(eq=False)
class Table:
    """All that an estimate knows of one component. It is shipped, derived, or read off modules."""

    spec: ModelSpec | None
    """How to build it for a trace, if it is a diffusers or transformers model."""
    rows: Sequence[Row]
    blocks: int
    geometry: Geometry
    first: tuple[str, ...]
    """The name of the first parameter of each of its modules."""
    polynomials: dict[str, Any] = attrs.field(factory=dict)
    """Only shipped tables have these. See `polynomials.py`."""
    traces: dict[str, Trace] = attrs.field(factory=dict)
    """Direct traces, by their `trace_key`."""
    profiles: dict[str, Any] = attrs.field(factory=dict)
    """Only shipped tables have these. See `profiles.py`."""
    is_prepared: bool = False
    """Whether it is live, and already has its LoRA, its casts and its quantisation."""
    lora: tuple[str, ...] = ()
    """The layers that a live component has a LoRA on. `rank` and `quantize` are as live."""
    rank: int | None = None
    quantize: str | None = None

    @functools.cached_property
    def packings(self) -> list[str]:
        """The types in which its checkpoint has packed weights."""
        return sorted({row.stored.dtype for row in self.rows if row.stored and row.is_packed})

    def to_json(self) -> dict[str, Any]:
        """Rows that differ only in the numbers in their names are stored once."""
        groups: dict[tuple[Any, ...], list[list[int]]] = {}
        for row in self.rows:
            numbers = [int(part) for part in re.findall(_NUMBER, row.name)]
            kept = "fp16" if row.kept_from_fp16 else row.kept
            key = (re.sub(_NUMBER, "{}", row.name), row.shape, row.kind, row.itemsize, kept)
            groups.setdefault(key, []).append([row.block, *numbers])
        return {
            "blocks": self.blocks,
            "geometry": attrs.asdict(self.geometry, filter=lambda f, value: value != f.default),
            "first": self.first,
            "aliases": {row.name: row.aliases for row in self.rows if row.aliases},
            "rows": [[*key, members] for key, members in groups.items()],
            "polynomials": self.polynomials,
            "traces": self.traces,
            "profiles": self.profiles,
        }

    @classmethod
    def from_json(cls, spec: ModelSpec, data: Mapping[str, Any]) -> Table:
        rows = []
        for pattern, shape, kind, itemsize, kept, members in data["rows"]:
            for block, *numbers in members:
                name = pattern.format(*numbers)
                aliases = tuple(data["aliases"].get(name, ()))
                always, from_fp16 = kept is True, kept == "fp16"
                rows.append(
                    Row(name, tuple(shape), kind, itemsize, always, block, aliases, from_fp16)
                )
        traces = {key: Trace.from_json(trace) for key, trace in data["traces"].items()}
        geometry = Geometry(**data["geometry"])
        first = tuple(data["first"])
        polynomials, profiles = data["polynomials"], data["profiles"]
        return cls(spec, rows, data["blocks"], geometry, first, polynomials, traces, profiles)
