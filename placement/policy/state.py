"""The records that a plan is made of."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import attrs

RELEASED = "released"
EXTERNAL = "external"
SELECTORS = ("none", "all", "lora", "embedding")


def _as_tuple(value: Any) -> tuple[str, ...] | None:
    return None if value is None else (value,) if isinstance(value, str) else tuple(value)


def _as_pair(value: Any) -> tuple[int, int] | None:
    return None if value is None else (value, value) if isinstance(value, int) else tuple(value)


def _as_proxy(value: Mapping[str, str]) -> Mapping[str, str]:
    return MappingProxyType(dict(value))


@attrs.frozen(kw_only=True)
class State:
    """What one phase asks of one component. `None` means that it stays as it is."""

    device: str | None = None
    training: bool | None = None
    trainable: tuple[str, ...] | None = attrs.field(default=None, converter=_as_tuple)
    requires_grad: bool | None = None
    stream_blocks: int | None = None
    offload_activations: bool | None = None

    @property
    def sets_trainability(self) -> bool:
        return self.trainable is not None or self.requires_grad is not None

    @property
    def selectors(self) -> tuple[str, ...]:
        """Those of `trainable` that can match something."""
        return tuple(selector for selector in self.trainable or () if selector != "none")

    @property
    def learns(self) -> bool:
        return bool(self.requires_grad or self.selectors)

    def over(self, under: State) -> State:
        """This state's settings, and `under`'s where it has none."""
        given = {key: value for key in _KEYS if (value := getattr(self, key)) is not None}
        if self.sets_trainability:
            given = {"trainable": None, "requires_grad": None} | given
        return attrs.evolve(under, **given)


States = Mapping[str, State]
"""By the name of the component."""

_KEYS = tuple(attrs.fields_dict(State))


@attrs.frozen(kw_only=True)
class Workload:
    """The run, as far as its memory goes. `None` means that the plan does not say."""

    resolution: tuple[int, int] | None = attrs.field(default=None, converter=_as_pair)
    frames: int | None = None
    batch_size: int | None = None
    text_tokens: int | None = None
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] | None = attrs.field(default=None, converter=_as_tuple)
    lora_dropout: float | None = None
    optimizer: str | None = None
    ema: bool | None = None
    gradient_checkpointing: bool | None = None
    autocast: str | None = None
    quantize: Mapping[str, str] = attrs.field(factory=dict, converter=_as_proxy)
    processes: int | None = None
