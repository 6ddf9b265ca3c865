"""Optimizers and moving averages, whose state follows their parameters."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from placement.errors import PlanError
from placement.runtime.away import classes, on_host
from placement.runtime.libraries import overrides, subclasses, torch_parallel, wrappers
from placement.runtime.memory.host import HostMemory
from placement.runtime.memory.spans import has_bytes, plain_mode
from placement.runtime.modules.inventory import HOLDS_NO_TENSOR, ComponentInventory, TensorRef
from placement.runtime.modules.step_guard import StepGuard, TokenRows

# Scalars that torch's optimizers keep on the host, even for a parameter that is a scalar too.
_COUNTERS = (".step", ".mu_product")
_MAX_NESTING = 8
# An optimizer may refer to these, but they are the trainer's.
_NOT_STATE = (nn.Module, torch.amp.GradScaler, torch.utils.data.DataLoader, logging.Logger, type)


class TrackedOptimizers:
    """The optimizers and EMAs that were attached, and the tensors that they hold.

    They are held weakly, so a discarded optimizer frees its state. The state is read afresh each
    time, since `load_state_dict` replaces it.
    """

    def __init__(self, host: HostMemory, accelerator: torch.device) -> None:
        self._host, self._accelerator = host, accelerator
        self.optimizers: WeakKeyDictionary[torch.optim.Optimizer, StepGuard] = WeakKeyDictionary()
        self.emas: WeakKeyDictionary[Any, list[torch.Tensor]] = WeakKeyDictionary()
        self._wrappers: WeakKeyDictionary[Any, None] = WeakKeyDictionary()

    def add(self, thing: Any, parameters: Iterable[torch.Tensor] | None, rows: TokenRows) -> None:
        if (optimizer := wrappers.inner_optimizer(thing)) is not None:
            if earlier := StepGuard.on(optimizer):
                earlier.detach()
            self.optimizers.pop(optimizer, None)  # They are in the order of their latest `add`.
            self.optimizers[optimizer] = StepGuard(optimizer, rows, self._accelerator)
            if thing is not optimizer:
                with contextlib.suppress(TypeError):  # It cannot be referred to weakly.
                    self._wrappers[thing] = None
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
        self._cut_averages(thing)
        if hasattr(thing, "load_state_dict"):
            overrides.remove(thing, overrides.owner_of(thing, "load_state_dict"))
            overrides.add(thing, "load_state_dict", self._load_average, self)

    def _cut_averages(self, ema: Any) -> None:
        """An EMA may have been built from, or saved as, a whole copy of a sharded model."""
        for index, weight in enumerate(self.emas.get(ema, [])[: len(ema.shadow_params)]):
            if torch_parallel.is_dtensor(weight):
                ema.shadow_params[index] = torch_parallel.cut_like(weight, ema.shadow_params[index])

    def mark_averages(self) -> None:
        """An average in RAM counts as on the card, so that its step can read weights there."""
        for ema in self.emas:
            for average in ema.shadow_params:
                on_host.clones_for(self._accelerator).mark(average)

    def _load_average(self, ema: Any, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An EMA takes the saved tensors as they are. Each goes to where the one before it was."""
        places = [average.device for average in ema.shadow_params]
        result = load(*args, **kwargs)
        self._cut_averages(ema)
        with plain_mode():
            for index, place in enumerate(places[: len(ema.shadow_params)]):
                ema.shadow_params[index] = ema.shadow_params[index].to(place)
        self._cut_averages(ema)  # A shard that was moved has lost its class.
        self.mark_averages()
        return result

    def remove(self, thing: Any) -> None:
        """Undo the `add` of an optimizer."""
        if (optimizer := wrappers.inner_optimizer(thing)) is not None:
            self.optimizers.pop(optimizer).detach()
            for wrapper in self.wrappers_of(optimizer):
                del self._wrappers[wrapper]

    def is_own(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether it is attached, and no other Placer has attached it since."""
        guard = self.optimizers.get(optimizer)
        return guard is not None and StepGuard.on(optimizer) is guard

    def own_optimizers(self) -> list[torch.optim.Optimizer]:
        return list(filter(self.is_own, self.optimizers))

    def wrappers_of(self, optimizer: torch.optim.Optimizer) -> list[Any]:
        return [each for each in self._wrappers if wrappers.inner_optimizer(each) is optimizer]

    def clear(self) -> None:
        for guard in self.optimizers.values():
            guard.detach()
        for ema in self.emas:
            overrides.remove(ema, self)
            for average in ema.shadow_params:
                classes.unmark(average)
        self.optimizers.clear()
        self.emas.clear()
        self._wrappers.clear()

    def scan(self, components: Iterable[ComponentInventory]) -> dict[str, ComponentInventory]:
        optimizers, emas = ComponentInventory("optimizer"), ComponentInventory("ema")
        seen = {id(thing) for thing in (*self.optimizers, *self._wrappers, *self.emas)}
        for optimizer in self.optimizers:
            seen.add(id(optimizer.state))
            seen.update(map(id, parameters_of(optimizer)))
            optimizers.others += state_of(optimizer, self._host, seen=seen)
        for ema, parameters in self.emas.items():
            seen.update(map(id, parameters))
            for index, pair in enumerate(zip(ema.shadow_params, parameters, strict=False)):
                emas.others += _tensors_held(ema, f"shadow_params.{index}", *pair, seen)
        seen.update(id(ref.tensor) for ref in (*optimizers.others, *emas.others))
        holders = [(optimizers, o, parameters_of(o)) for o in (*self.optimizers, *self._wrappers)]
        holders += [(emas, ema, parameters) for ema, parameters in self.emas.items()]
        of_components: set[int] | None = None
        for found, holder, parameters in holders:
            if rest := list(self._attributes(holder, seen)):
                of_components = of_components or {id(r.tensor) for c in components for r in c.refs}
                found.others += [ref for ref in rest if id(ref.tensor) not in of_components]
                found.follows[id(holder)] = parameters
        return {found.name: found for found in (optimizers, emas) if found.others}

    def _attributes(self, holder: Any, seen: set[int]) -> Iterator[TensorRef]:
        """What it keeps anywhere else, as in its `param_groups`, and has put on a device."""
        fields = _fields(holder)
        if isinstance(holder, torch.optim.Optimizer) and holder in self.optimizers:
            fields["state"] = {k: v for k, v in holder.state.items() if not torch.is_tensor(k)}
        for key, value in fields.items():
            for ref in _tensors_held(holder, key, value, None, seen):
                if not _is_at_home(ref.tensor, self._host):
                    yield ref


def state_of(
    optimizer: torch.optim.Optimizer,
    host: HostMemory,
    only: Collection[int] | None = None,
    seen: set[int] | None = None,
) -> Iterator[TensorRef]:
    """The tensors in `optimizer.state` that move, of all parameters or of those with these ids."""
    if seen is None:
        seen = {id(optimizer), id(optimizer.state), *(only or ())}
    members = ((group, p) for group in optimizer.param_groups for p in group["params"])
    for index, (group, parameter) in enumerate(members):
        if only is not None and id(parameter) not in only:
            continue
        on_device = group.get("fused") or group.get("capturable")
        state = optimizer.state.get(parameter)
        for ref in _tensors_held(optimizer, f"state.{index}", state, parameter, seen):
            tensor = ref.tensor
            is_moment = tensor.ndim == parameter.ndim and not ref.key.endswith(_COUNTERS)
            if tensor.ndim or is_moment or on_device or not _is_at_home(tensor, host):
                yield ref


def is_state(ref: TensorRef) -> bool:
    """Whether `state_of` found it."""
    is_of_optimizer = ref.holder is wrappers.inner_optimizer(ref.holder)  # And not of its wrapper.
    return is_of_optimizer and ref.owner is not None and ref.key.startswith("state.")


def _is_at_home(tensor: torch.Tensor, host: HostMemory) -> bool:
    """Whether the optimizer itself keeps this on the host, as Adam does its `step`."""
    return tensor.is_cpu and has_bytes(tensor) and not host.owns(tensor)


def parameters_of(thing: Any) -> list[torch.Tensor]:
    optimizer = wrappers.inner_optimizer(thing)
    groups = optimizer.param_groups if optimizer else ()
    return [parameter for group in groups for parameter in group["params"]]


def _tensors_held(
    holder: Any, key: str, value: Any, owner: torch.Tensor | None, seen: set[int], depth: int = 0
) -> Iterator[TensorRef]:
    """The tensors in a value, through containers and plain objects, apart from those `seen`."""
    if type(value) in HOLDS_NO_TENSOR or id(value) in seen or depth > _MAX_NESTING:
        return
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, torch.Tensor):
        # bitsandbytes' paged state is managed memory, which the driver moves.
        if not getattr(value, "is_paged", False):
            yield TensorRef(holder, key, value, "optimizer", owner)
        items = subclasses.fields(value).items() if subclasses.is_wrapper(value) else ()
    elif isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple | deque | set):
        items = enumerate(value)
    elif not _is_the_trainers(value):
        seen.add(id(value))
        items = _fields(value).items()
    for index, (field, item) in enumerate(items):
        is_by_parameter = isinstance(field, torch.Tensor)
        name = f"{key}.{index if is_by_parameter else field}"
        follows = field if is_by_parameter else owner
        yield from _tensors_held(holder, name, item, follows, seen, depth + 1)


def _is_the_trainers(value: object) -> bool:
    is_code = inspect.isroutine(value) or inspect.ismodule(value)
    return (
        is_code or isinstance(value, _NOT_STATE) or type(value).__module__.startswith("accelerate")
    )


def _fields(value: object) -> dict[str, Any]:
    """An object's attributes, whether they are in its `__dict__` or in slots."""
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {key: item for part in parts for key, item in (part or {}).items()}
