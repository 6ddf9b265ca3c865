"""The state dict of a layer that we quantised, which is that of the plain layer.

The script did not ask for the quantising, and saves and loads as if there were none. What it saves
is the weight that the layer computes with, so any library opens the file.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.away.absent import AbsentValue
from placement.runtime.away.on_host import results_for
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.quantizers.registry import is_quantized, quantizer_of
from placement.runtime.libraries.torch_parallel import is_dtensor
from placement.runtime.loading.read_back import released_weight
from placement.runtime.memory import devices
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
        if not is_quantized(layer.get_parameter("weight")):
            return
        # The layer's own keys are the last, and all but these two are the library's.
        for key in list(itertools.takewhile(lambda key: key.startswith(prefix), reversed(state))):
            if key.removeprefix(prefix).startswith(("weight.", "weight_format", "SCB")):
                del state[key]
        if not is_dtensor(layer.weight):  # No rank could unpack it alone.
            state[f"{prefix}weight"] = _Unpacked(layer, self).alias(self.dtype)

    def _before_loading(
        self, layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        weight, value = layer.get_parameter("weight"), state.get(f"{prefix}weight")
        quantizer = quantizer_of(weight)
        if quantizer is None or value is None or is_quantized(value) or value.shape != self.shape:
            return
        value = value.detach().to(CPU, self.dtype)
        if released := released_weight(weight):
            released.bring()
        with plain_mode():
            # Quantising what was unpacked need not give the same bits again.
            if not torch.equal(value, self.unpacked(layer)):
                value = value.to(weight.device)
                pairs = quantizer.reproduce(layer, "weight", weight, value, lambda _: None)
                for live, new in pairs:
                    assert new is not None
                    live.copy_(new)
        state[f"{prefix}weight"] = weight

    def unpacked(self, layer: nn.Module) -> torch.Tensor:
        weight = layer.get_parameter("weight")
        released, quantizer = released_weight(weight), quantizer_of(weight)
        assert quantizer is not None
        if released:
            released.bring()
        with plain_mode():
            values = quantizer.dequantize(layer).to(CPU, self.dtype)
        if released:
            released.reader.release_unused()
        return values


class _Unpacked(AbsentValue):
    """A quantised weight's plain values. They are worked out when they are used, and not before.

    So a state dict costs no memory, whoever takes one only to pick the LoRA out of it.
    """

    def __init__(self, layer: nn.Module, state: PlainState) -> None:
        super().__init__(torch.empty(state.shape, dtype=state.dtype, device="meta"))
        self._layer, self._state = layer, state
        self._values: torch.Tensor | None = None
        self._version, self._is_held = 0, False

    @property
    def present(self) -> torch.Tensor | None:
        return self._values

    def bring(self, holds: bool) -> torch.Tensor:
        if self._values is None:
            device = self._layer.get_parameter("weight").device
            home = devices.by_name("auto") if device == CPU else device
            self._values = results_for(home).mark(self._state.unpacked(self._layer))
            self._version = torch_private.version(self._values)
        self._is_held |= holds
        return self._values

    def after_use(self) -> None:
        values, self._values = self._values, self._values if self._is_held else None
        if values is not None and torch_private.version(values) != self._version:
            self._values = None
            raise StateError(
                "this weight is quantised, and its state dict has only a copy, which cannot be "
                "written to. Give the new values to load_state_dict."
            )
