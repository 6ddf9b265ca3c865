"""The state dict of a layer that we quantised, which is that of the plain layer.

The script did not ask for the quantising, and saves and loads as if there were none. What it saves
is the weight that the layer computes with, so any library opens the file.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.away.absent import AbsentValue
from placement.runtime.libraries.quantizers.registry import is_quantised, quantizer_of
from placement.runtime.loading.read_back import released_weight
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.spans import plain_mode


@attrs.frozen
class PlainState:
    """Two hooks on one quantised layer. They stay for as long as it is quantised."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def hook(self, layer: nn.Module) -> None:
        layer.register_state_dict_post_hook(functools.partial(self._after_saving))
        layer.register_load_state_dict_pre_hook(self._before_loading)

    def _after_saving(self, layer: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        if not is_quantised(layer.get_parameter("weight")):
            return
        # The layer's own keys are the last, and all but these two are the library's.
        for key in list(itertools.takewhile(lambda key: key.startswith(prefix), reversed(state))):
            if key.removeprefix(prefix).startswith(("weight.", "weight_format", "SCB")):
                del state[key]
        state[f"{prefix}weight"] = _Unpacked(layer, self).alias(self.dtype)

    def _before_loading(
        self, layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        weight, value = layer.get_parameter("weight"), state.get(f"{prefix}weight")
        quantizer = quantizer_of(weight)
        if quantizer is None or value is None or is_quantised(value) or value.shape != self.shape:
            return
        value = value.detach().to(CPU, self.dtype)
        if released := released_weight(weight):
            released.bring()
        with plain_mode():
            # Quantising what was unpacked need not give the same bits again.
            if not torch.equal(value, self.unpacked(layer)):
                value = value.to(weight.device)
                for live, new in quantizer.reproduce(
                    layer, "weight", weight, value, lambda _: None
                ):
                    assert new is not None
                    live.copy_(new)
        state[f"{prefix}weight"] = weight

    def unpacked(self, layer: nn.Module) -> torch.Tensor:
        weight = layer.get_parameter("weight")
        released, quantizer = released_weight(weight), quantizer_of(weight)
        assert quantizer is not None
        with released.borrowed() if released else contextlib.nullcontext(), plain_mode():
            return quantizer.dequantize(layer).to(CPU, self.dtype)


class _Unpacked(AbsentValue):
    """A quantised weight's plain values. They are worked out when they are used, and not before.

    So a state dict costs no memory, whoever takes one only to pick the LoRA out of it.
    """

    def __init__(self, layer: nn.Module, state: PlainState) -> None:
        super().__init__(torch.empty(state.shape, dtype=state.dtype, device="meta"), CPU)
        self._layer, self._state = layer, state
        self._kept: torch.Tensor | None = None

    @property
    def kept(self) -> torch.Tensor | None:
        return self._kept

    def read(self) -> torch.Tensor:
        return self._state.unpacked(self._layer) if self._kept is None else self._kept

    def keep(self, value: torch.Tensor, is_written: bool) -> torch.Tensor:
        if is_written:
            raise StateError(
                "this weight is quantised, and its state dict has only a copy, which cannot be "
                "written to. Give the new values to load_state_dict."
            )
        self._kept = value
        return value
