"""What is traced, and the terms that a trace gives: bytes as polynomials in the run's sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

# A polynomial maps monomials to coefficients. "bhw" stands for batch x height x width.
Polynomial = Mapping[str, float]
Sizes = Mapping[str, float]
"""b: batch. h, w: the coarsest grid. f: latent frames. t: text tokens. r: LoRA rank."""


@attrs.frozen(kw_only=True)
class TraceSettings:
    """Everything that changes which tensors a component allocates, as opposed to their sizes."""

    task: str
    """`train`, `infer`, or a VAE's `encode` and `decode`."""
    half: bool
    """Whether frozen weights have 16 bits. bf16 and fp16 take the same memory."""
    learner_half: bool = False
    autocast: bool = False
    trainable: tuple[str, ...] = ()
    lora: tuple[str, ...] = ()
    dropout: bool = False
    quantize: str | None = None
    checkpointing: bool = False
    text_learns: bool = False
    controlnet: str | None = None
    """The precision of a ControlNet that runs with the denoiser: `half` or `full`."""
    controlnet_learns: bool = False
    single: bool = True
    """A batch of one reshapes without copying, so it is traced apart."""
    chunks: int = 1
    """The latent frames of a video VAE, which runs them one by one."""
    gpu: bool = True
    """A GPU fuses RMSNorm, and copies a channels-last input of group norm. The CPU does neither."""

    @property
    def key(self) -> str:
        changed = [
            field.name if value is True else f"{field.name}={_spell(value)}"
            for field in attrs.fields(TraceSettings)[1:]
            if (value := getattr(self, field.name)) != field.default
        ]
        return " ".join([self.task, *changed])


def _spell(value: object) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value).lower()


class Usage(NamedTuple):
    peak: int
    """The most that is alive at once beyond the weights, gradients included."""
    held: int = 0
    """What is alive between forward and backward."""
    host: int = 0


def evaluate(terms: Mapping[str, Any], sizes: Sizes, offloaded: bool = False) -> Usage:
    """The peak is the highest of a few lines, each of them one moment of the trace."""

    def value(polynomial: Polynomial) -> int:
        return round(sum(c * math.prod(sizes[v] for v in term) for term, c in polynomial.items()))

    part = terms["offloaded" if offloaded and "offloaded" in terms else "resident"]
    return Usage(
        max(map(value, part["peaks"])), value(part.get("held", {})), value(part.get("host", {}))
    )
