"""Recognising a cast copy of a weight among the tensors that autograd saves.

Autocast, and fp8 storage with layerwise casting, hand a layer's product a converted copy. Kept
for backward, those copies would add up to the whole model on the device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from placement.runtime.away.classes import plain_class
from placement.runtime.libraries import torch_private
from placement.runtime.modules.hooks import HookSet, OutsideGraphs

_PLAIN = tuple(cls.forward for cls in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d))


def may_cast(layer: nn.Module) -> bool:
    """Whether this is one of torch's own layers, with a weight in a dtype that gets converted."""
    weight = torch_private.own_weight(layer)
    is_plain = type(layer).forward in _PLAIN and plain_class(weight) is nn.Parameter
    return is_plain and weight is not None and weight.itemsize != 2


class CastWatcher:
    """Knows which of the watched layers is inside its forward now, if any is."""

    def __init__(self) -> None:
        self._running: Any = None

    def watch(self, hooks: HookSet, layer: nn.Module) -> None:
        hooks.will_hook(layer)
        layer.register_forward_pre_hook(OutsideGraphs(hooks, layer, self._enter))
        layer.register_forward_hook(OutsideGraphs(hooks, layer, self.forget), prepend=True)

    def _enter(self, layer: nn.Module) -> None:
        self._running = layer

    def forget(self, *_: object) -> None:
        self._running = None

    def source_of(self, saved: torch.Tensor) -> torch.Tensor | None:
        """The weight that `saved` is a cast of.

        Autograd knows this of a weight that learns. Of a frozen one, it is all that a watched
        layer saves in the weight's shape, and without a gradient.
        """
        if saved.requires_grad:
            learner = torch_private.cast_from(saved)
            return learner if learner is not None and _is_laid_out_as(saved, learner) else None
        layer = self._running
        # A layer that learns also saves its input, which may have that shape by chance.
        if layer is None or layer.weight.requires_grad or _is_altered(layer):
            return None
        weight: torch.Tensor = layer.weight
        return weight if _is_laid_out_as(saved, weight) else None


def _is_laid_out_as(saved: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether it is a whole storage with the weight's strides, or with those of its transpose."""
    if weight.ndim < 2 or saved.untyped_storage().nbytes() != saved.nbytes:
        return False
    forms = [(t.shape, t.stride()) for t in (weight, weight.detach().transpose(0, 1))]
    return (saved.shape, saved.stride()) in forms


def _is_altered(layer: nn.Module) -> bool:
    """A forward that someone replaced may compute any weight that it likes."""
    hooks = getattr(vars(layer).get("_diffusers_hook"), "hooks", None)
    return "forward" in vars(layer) and list(hooks or ()) != ["layerwise_casting"]
