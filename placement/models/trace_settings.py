"""What is asked of a trace, and what it answers."""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs

NO_BLOCK = -1
"""In place of a block's index, for what is in none and so cannot be streamed."""


@attrs.frozen(kw_only=True)
class TraceSettings:
    """Everything that changes which tensors a component allocates, as opposed to their sizes."""

    task: str
    """`train`, `infer`, or a VAE's `encode` and `decode`."""
    half: bool
    """Whether frozen weights have 16 bits. bf16 and fp16 take the same memory."""
    learner_half: bool = False
    """The same, for adapters and for weights that learn."""
    autocast: bool = False
    trainable: tuple[str, ...] = ()
    """The selectors of what learns."""
    lora: tuple[str, ...] = ()
    """The targets of the LoRA, if there is one."""
    dropout: bool = False
    quantize: str | None = None
    checkpointing: bool = False
    frees_gradients: bool = False
    """Whether a block's gradients go once the next block has its own, and no cast is cached."""
    text_learns: bool = False
    """Whether a denoiser has to pass gradients back to the text encoder."""
    controlnet: str | None = None
    """The precision of a ControlNet that runs with the denoiser: `half` or `full`."""
    controlnet_learns: bool = False
    gpu: bool = True
    """A GPU fuses RMSNorm, and the CPU does not."""
    channels_last_norm: bool = False
    """Whether a GPU's group norm takes a channels-last input as it is, instead of a copy."""
    tiling: bool = False
    """Whether a VAE tiles. The number of tiles is no polynomial, so only direct traces have it."""

    @property
    def key(self) -> str:
        """The settings as one line of text, which leaves out those at their defaults."""
        words = [self.task]
        for field in attrs.fields(TraceSettings)[1:]:
            value = getattr(self, field.name)
            if value is True and field.default is not True:
                words.append(field.name)
            elif value != field.default:
                spelt = ",".join(value) if isinstance(value, tuple) else str(value).lower()
                words.append(f"{field.name}={spelt}")
        return " ".join(words)


class Sizes(NamedTuple):
    """The sizes of one call. Those that a component does not have are left at 1."""

    batch: int = 1
    height: int = 1
    """In latent cells, as are `width` and `frames`."""
    width: int = 1
    frames: int = 1
    tokens: int = 1
    rank: int = 1
    audio: int = 1
    """The latent frames of a clip's sound."""


class Usage(NamedTuple):
    """The bytes that one call takes beyond the weights."""

    peak: int
    """The most that is alive at once on the device, gradients included."""
    held: int = 0
    """What is alive on the device between forward and backward."""
    host: int = 0
    """What waits on the host between forward and backward."""


class Work(NamedTuple):
    """What the card is asked to do, apart from unpacking quantised weights."""

    operators: int = 0
    """Those of torch that launch a kernel, and so no view and no allocation."""
    saved: int = 0
    """How many activations autograd keeps for backward."""
    products: int = 0
    """The FLOPs of products of matrices, and of convolutions."""
    attention: int = 0
    """The FLOPs of fused attention."""
    touched: int = 0
    """The bytes that the operators read and write."""


class Stretch(NamedTuple):
    """The work from the start of one block to that of the next."""

    block: int
    work: Work


class Profile(NamedTuple):
    """One call's stretches, in the order in which they run. Backward includes recomputation."""

    forward: tuple[Stretch, ...]
    backward: tuple[Stretch, ...] = ()


class Trace(NamedTuple):
    """One call's usage, with its activations on the device and with them offloaded."""

    resident: Usage
    offloaded: Usage
    reads_values: bool = False
    """Whether the model asked for a tensor's value. A trace has none, and answers 0."""
    profile: Profile | None = None
    """Shipped tables keep theirs apart: see `profiles.py`."""

    @classmethod
    def from_json(cls, data: list[Any]) -> Trace:
        resident, offloaded, reads_values, passes = data
        profile = passes and Profile(*map(_stretches_from_json, passes))
        return cls(Usage(*resident), Usage(*offloaded), bool(reads_values), profile)


def _stretches_from_json(data: list[Any]) -> tuple[Stretch, ...]:
    return tuple(Stretch(block, Work(*work)) for block, work in data)


def trace_key(settings: TraceSettings, sizes: Sizes) -> str:
    return f"{settings.key} at {'x'.join(map(str, sizes))}"


class NotTraced(Exception):
    """Why the activations of a component, or of a phase, are not known."""
