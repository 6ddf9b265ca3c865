"""The records that a plan is made of."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs

SELECTORS = ("none", "all", "lora", "embedding")


class Place(enum.StrEnum):
    """Where a component lives. Each value is the word that a preset has for it."""

    ACCELERATOR = "accelerator"
    ON_DEMAND = "on_demand"
    HOST = "cpu"
    RELEASED = "released"
    EXTERNAL = "external"
    ELSEWHERE = "elsewhere"
    """On another card than the plan's. Only an estimate tells that from the accelerator."""

    @classmethod
    def of(cls, device: str) -> Place:
        """The place of a preset's word, or of a card that torch names, such as `cuda:1`."""
        return cls(device) if device in tuple(cls) else cls.ACCELERATOR


RUNNING = (Place.ACCELERATOR, Place.ON_DEMAND)
"""The places of the components that a phase runs."""


class Parallel(enum.StrEnum):
    """How several ranks train one model. Each value is the word that a preset has for it."""

    REPLICATE = "replicate"
    SHARD = "shard"
    AUTO = "auto"


def _as_tuple(value: Any) -> tuple[str, ...] | None:
    return None if value is None else (value,) if isinstance(value, str) else tuple(value)


def _as_pair(value: Any) -> tuple[int, int] | None:
    return None if value is None else (value, value) if isinstance(value, int) else tuple(value)


def _as_proxy(value: Mapping[str, str]) -> Mapping[str, str]:
    return MappingProxyType(dict(value))


@attrs.frozen(kw_only=True, cache_hash=True)
class State:
    """What one phase asks of one component. `None` means that it stays as it is."""

    place: Place | None = None
    card: str | None = None
    """If it is on an accelerator that the phase names itself: torch's name for that."""
    waits: Place | None = None
    """Where it is off the card, as between calls on demand: on the host, or released."""
    training: bool | None = None
    trainable: tuple[str, ...] | None = attrs.field(default=None, converter=_as_tuple)
    requires_grad: bool | None = None
    stream_blocks: int | None = None
    disk_blocks: int | None = None
    stream_trainable: bool | None = None
    offload_activations: bool | None = None
    step_in_backward: bool | None = None
    """Only the optimizer has this, and the next."""
    step_on_cpu: bool | None = None
    elements: tuple[State, ...] = ()
    """For a list of modules that differ, the state of each. The rest is what they agree on."""

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> State:
        """The state that a phase of a preset gives, once the schema has checked it."""
        fields = dict(settings)
        if device := fields.pop("device", None):
            place = Place.of(device)
            fields |= {"place": place, "card": None if place == device else device}
        if waits := fields.get("waits"):
            fields["waits"] = Place(waits)
        return cls(**fields)

    @property
    def waits_on_disk(self) -> bool:
        """Whether it is released wherever it would be parked."""
        return self.waits is Place.RELEASED or bool(self.disk_blocks)

    @property
    def needs_checkpoint(self) -> bool:
        """Whether it is released, now or whenever it is off the card."""
        return self.place is Place.RELEASED or self.waits_on_disk

    @property
    def device(self) -> str | None:
        """Its place as a preset would write it."""
        return None if self.place is None else self.card or self.place.value

    @classmethod
    def of_elements(cls, elements: Sequence[State]) -> State:
        """The state of a list of modules, given that of each."""
        if len(set(elements)) == 1:
            return elements[0]
        agreed = [key for key in _KEYS if len({getattr(each, key) for each in elements}) == 1]
        return cls(**{key: getattr(elements[0], key) for key in agreed}, elements=tuple(elements))

    def for_each(self, count: int) -> Sequence[State]:
        """The state of each of a component's modules. The list may have been replaced since."""
        if len(self.elements) == count:
            return self.elements
        return [attrs.evolve(self, elements=())] * count

    @property
    def sets_trainability(self) -> bool:
        if self.elements:
            return any(element.sets_trainability for element in self.elements)
        return self.trainable is not None or self.requires_grad is not None

    @property
    def selectors(self) -> tuple[str, ...]:
        """Those of `trainable` that can match something."""
        if self.elements:
            return tuple(selector for element in self.elements for selector in element.selectors)
        return tuple(selector for selector in self.trainable or () if selector != "none")

    @property
    def learns(self) -> bool:
        return any(each.requires_grad or each.selectors for each in self.elements or [self])

    @property
    def base_learns(self) -> bool:
        """Whether more may learn than adapters and token embeddings, which are in no block."""
        return bool(self.requires_grad or set(self.selectors) - {"lora", "embedding"})

    @property
    def trains(self) -> bool:
        """Whether anything learns or is in train mode."""
        return self.learns or any(each.training for each in self.elements or [self])

    @functools.lru_cache(maxsize=4096)  # noqa: B019  A search lays the same few over each other.
    def over(self, under: State) -> State:
        """This state's settings, and `under`'s where it has none."""
        if count := len(self.elements or under.elements):
            pairs = zip(self.for_each(count), under.for_each(count), strict=True)
            return State.of_elements([above.over(below) for above, below in pairs])
        given = {key: value for key in _KEYS if (value := getattr(self, key)) is not None}
        if self.sets_trainability:
            given = {"trainable": None, "requires_grad": None} | given
        if self.place is not None:
            given["card"] = self.card
        return attrs.evolve(under, **given)


States = Mapping[str, State]
"""By the name of the component."""

_KEYS = tuple(key for key in attrs.fields_dict(State) if key != "elements")


@attrs.frozen(kw_only=True)
class Workload:
    """The run, as far as its memory and its time go. `None` means that the plan does not say."""

    apply: bool | None = None
    resolution: tuple[int, int] | None = attrs.field(default=None, converter=_as_pair)
    frames: int | None = None
    control_images: int | None = None
    sample_resolution: tuple[int, int] | None = attrs.field(default=None, converter=_as_pair)
    sample_frames: int | None = None
    batch_size: int | None = None
    text_tokens: int | None = None
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] | None = attrs.field(default=None, converter=_as_tuple)
    lora_dropout: float | None = None
    optimizer: str | None = None
    ema: bool | None = None
    gradient_accumulation: int | None = None
    gradient_checkpointing: bool | None = None
    vae_tiling: bool | None = None
    autocast: str | None = None
    quantize: Mapping[str, str] = attrs.field(factory=dict, converter=_as_proxy)
    processes: int | None = None
    processes_per_machine: int | None = None
    steps: int | None = None
