"""Stopping a loop that would mistake a step in backward for an ordinary one."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from placement.errors import StateError
from placement.plan import stepping
from placement.runtime.away import classes
from placement.runtime.libraries import torch_private


class SpentGradients:
    """Marks the weights that were stepped, from the end of backward until `optimizer.step()`.

    Their gradients are gone, so clipping, scaling, logging or discarding them would silently do
    nothing. All of those ask for `.grad`, which calls `refuse`. See [Note: marked tensors].
    """

    def __init__(self, refuse: Callable[[], None]) -> None:
        self._marked: dict[torch.Tensor, type] = {}
        """The class that each had before."""
        self._class_for = functools.cache(functools.partial(_refusing_class, refuse))

    def mark(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            if not hasattr(type(weight), "is_spent"):
                self._marked[weight] = type(weight)
                weight.__class__ = self._class_for(type(weight))

    def lift(self) -> None:
        for weight, before in self._marked.items():
            if hasattr(type(weight), "is_spent"):
                weight.__class__ = before
        self._marked = {}
        self._class_for.cache_clear()


def _refusing_class(refuse: Callable[[], None], base: Any) -> type:
    def call(
        func: classes.Function,
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        if classes.name_of(func) in ("grad", "grad=") and not torch_private.in_backward():
            refuse()
        if classes.is_marked_class(base):
            return base.__torch_function__(func, types, args, kwargs)
        with torch_private.as_stored():
            return func(*args, **kwargs)

    return classes.marked_class(base, call, is_spent=True)


def is_finite(losses: Iterable[torch.Tensor]) -> bool:
    """This makes the host wait for the forward."""
    return not any(loss.detach().isfinite().logical_not().any().item() for loss in losses)


def refuse_scaled(losses: Iterable[torch.Tensor]) -> None:
    """Refuse the loss of a GradScaler before any block is stepped with its scaled gradients.

    Nothing links a scaler to its optimizer until `unscale_`, which is too late. So a loss that ends
    in a product is refused if the process has a scaler that is in use.
    """
    if not any(loss.grad_fn and loss.grad_fn.name() == "MulBackward0" for loss in losses):
        return
    kinds = [torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()]
    scalers = [found for found in gc.get_referrers(*kinds) if type(found) in kinds]
    if any(scaler.is_enabled() and torch_private.has_scaled(scaler) for scaler in scalers):
        raise StateError(
            "step_in_backward cannot be used with a GradScaler, which unscales the gradients only "
            f"after backward. Use bf16 with no scaler, or stream_trainable or {stepping.ON_HOST}."
        )
