"""Optimizers and moving averages, whose state follows their parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

from placement.errors import PlanError
from placement.runtime.libraries import wrappers
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.spans import has_bytes
from placement.runtime.modules.inventory import OPTIMIZER, ComponentInventory, TensorRef, tensors_in

# Scalars that torch's optimizers keep on the host, even for a parameter that is a scalar too.
_COUNTERS = (".step", ".mu_product")

TokenRows = Callable[[], list[tuple[torch.Tensor, list[int]]]]


class TrackedOptimizers:
    """The optimizers and EMAs that were attached, and the tensors of their state.

    They are held weakly, so a discarded optimizer frees its state. The state is read afresh each
    time, since `load_state_dict` replaces it.
    """

    def __init__(self, host: HostMemory) -> None:
        self._host = host
        self.optimizers: WeakKeyDictionary[torch.optim.Optimizer, None] = WeakKeyDictionary()
        self.emas: WeakKeyDictionary[Any, list[torch.Tensor]] = WeakKeyDictionary()

    def add(self, thing: Any, parameters: Iterable[torch.Tensor] | None, rows: TokenRows) -> None:
        if (optimizer := wrappers.inner_optimizer(thing)) is not None:
            if optimizer not in self.optimizers:
                self.optimizers[optimizer] = None
                guard = _StepGuard(rows)
                optimizer.register_step_pre_hook(guard.before_step)
                optimizer.register_step_post_hook(guard.after_step)
            return
        if not hasattr(thing, "shadow_params"):
            raise PlanError(
                f"cannot attach a {type(thing).__name__}. Give a torch optimizer, a wrapper with "
                "one as `.optimizer`, or an EMA with `shadow_params`."
            )
        followed = [] if parameters is None else list(parameters)
        if len(followed) != len(thing.shadow_params):
            raise PlanError(
                f"the EMA averages {len(thing.shadow_params)} parameters, and {len(followed)} "
                "were given. Call attach(ema, parameters) with those that it was built from."
            )
        self.emas[thing] = followed

    def scan(self) -> dict[str, ComponentInventory]:
        found = {"optimizer": ComponentInventory("optimizer"), "ema": ComponentInventory("ema")}
        for optimizer in self.optimizers:
            found["optimizer"].others += self._state(optimizer)
        for ema, parameters in self.emas.items():
            for index, pair in enumerate(zip(ema.shadow_params, parameters, strict=False)):
                key = f"shadow_params.{index}"
                found["ema"].others += tensors_in(ema, key, pair[0], OPTIMIZER, pair[1])
        return {name: component for name, component in found.items() if component.others}

    def _state(self, optimizer: torch.optim.Optimizer) -> Iterator[TensorRef]:
        index = 0
        for number, group in enumerate(optimizer.param_groups):
            on_device = group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                state = optimizer.state.get(parameter)
                for ref in tensors_in(optimizer, f"state.{index}", state, OPTIMIZER, parameter):
                    tensor = ref.tensor
                    # bitsandbytes' paged state is managed memory, which the driver moves.
                    if getattr(tensor, "is_paged", False):
                        continue
                    is_moment = tensor.ndim == parameter.ndim and not ref.key.endswith(_COUNTERS)
                    if tensor.ndim or is_moment or on_device or not self._is_at_home(tensor):
                        yield ref
                index += 1
            settings = {key: value for key, value in group.items() if key != "params"}
            first = next(iter(group["params"]), None)
            for ref in tensors_in(optimizer, f"param_groups.{number}", settings, OPTIMIZER, first):
                if not self._is_at_home(ref.tensor):
                    yield ref

    def _is_at_home(self, tensor: torch.Tensor) -> bool:
        """Whether the optimizer itself keeps this on the host, as Adam does its `step`."""
        return tensor.is_cpu and has_bytes(tensor) and not self._host.owns(tensor)


class _StepGuard:
    """Keeps a step from changing what must not learn, which weight decay and momentum would.

    Before a step it takes away the gradients of frozen parameters, and copies the embedding tables.
    After the step it puts back those gradients, and every row but the given ones. It holds nothing
    between steps.
    """

    def __init__(self, rows: TokenRows) -> None:
        self._rows = rows
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._tables: list[tuple[torch.Tensor, list[int], torch.Tensor]] = []

    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        self._gradients = [(p, p.grad) for p in frozen if p.grad is not None]
        for parameter, _gradient in self._gradients:
            parameter.grad = None
        stepped = {id(parameter) for parameter in parameters}
        self._tables = [
            (weight, ids, weight.detach().clone())
            for weight, ids in self._rows()
            if id(weight) in stepped and weight.requires_grad
        ]

    def after_step(self, *_: Any) -> None:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        for weight, ids, old in self._tables:
            old[ids] = weight.detach()[ids]
            weight.detach().copy_(old)
        self._gradients, self._tables = [], []
