"""Stochastic rounding, without which most updates of a 16-bit weight are rounded away.

The optimizer's own step runs on fp32 copies of a few weights, their gradients and their state. Each
result is then rounded up or down at random, the nearer value the more likely, so that on average
nothing is lost. The draws depend only on the count of steps and on the weight's place in the
optimizer. So they are the same under every plan and on every rank, and change no other draw.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import attrs
import torch

from placement.plan.stepping import ROUNDED_AT_ONCE
from placement.runtime.away.classes import plain_class
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.torch_parallel import is_dtensor
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.inventory import ComponentInventory

STEP_COUNT = "placement_steps"
"""The key of the count in each of the optimizer's groups, which are saved with its state."""

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_CHOOSE_THEIR_DTYPES = ("bitsandbytes.", "transformers.", "torchao.")
"""These optimizers' state does not take after the weights, so it is left as it is."""


def round_into(target: torch.Tensor, wide: torch.Tensor, seed: int) -> None:
    """Add noise below the last bit that `target` keeps, and cut there. An exact value stays."""
    generator = torch.Generator(wide.device).manual_seed(seed)
    step = 1 << _DROPPED_BITS[target.dtype]
    target, wide = torch.atleast_1d(target, wide)
    rows = max(1, ROUNDED_AT_ONCE * len(wide) // max(wide.numel(), 1))
    for into, values in zip(target.split(rows), wide.split(rows), strict=True):
        options: dict[str, Any] = {"dtype": torch.int32, "device": wide.device}
        bits = torch.randint(step, values.shape, generator=generator, **options)
        bits.add_(values.view(torch.int32)).bitwise_and_(-step)
        into.copy_(torch.where(values.isnan(), values, bits.view(torch.float32)))


def compensates(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it keeps the lost bits, as optimi's do, or rounds at random, as torchao's can."""
    for settings in (vars(optimizer), *optimizer.param_groups):
        for name, value in settings.items():
            is_switch = value is None or isinstance(value, bool)  # `None` is "where it is needed".
            if is_switch and value is not False and ("kahan" in name or "stochastic" in name):
                return True
    return False


class RoundedWeights:
    """Which weights of one Placer are rounded stochastically, given the plan's `setting`.

    With none, those are that the Placer cast or loaded in 16 bits, and any that such a component
    gains later, as an adapter takes its layer's dtype. They are kept by module and key, and weakly.
    """

    def __init__(self, setting: bool | None) -> None:
        self._setting = setting
        self._given: WeakKeyDictionary[Any, dict[str, torch.dtype | None]] = WeakKeyDictionary()
        """The dtype that we gave each parameter, or `None` if it has the user's."""
        self._roots = WeakSet[Any]()

    def note(self, component: ComponentInventory, ours: Collection[int]) -> None:
        """`ours` has the ids of the parameters whose dtype the Placer chose."""
        for ref in component.parameters:
            dtype = ref.tensor.dtype if id(ref.tensor) in ours else None
            self._given.setdefault(ref.holder, {})[ref.key] = dtype
            if dtype in _DROPPED_BITS:
                self._roots.update(component.roots)

    def among(self, components: Iterable[ComponentInventory]) -> set[int]:
        found = set()
        for component in components if self._setting is not False else ():
            is_ours = not self._roots.isdisjoint(component.roots)
            for ref in component.parameters:
                dtype = ref.tensor.dtype
                given = self._given.get(ref.holder, {}).get(ref.key, dtype if is_ours else None)
                is_plain = plain_class(ref.tensor) is torch.nn.Parameter
                is_plain |= component.is_sharded and is_dtensor(ref.tensor)
                if is_plain and dtype in _DROPPED_BITS and (self._setting or given == dtype):
                    found.add(id(ref.tensor))
        return found


@attrs.define
class _Widened:
    """One weight during its step."""

    weight: torch.Tensor
    other: torch.Tensor
    """The weight's 16-bit contents, while the weight's own object has the fp32 ones."""
    state: dict[str, torch.Tensor]
    """Its 16-bit state."""
    is_new: bool
    """Whether it had no state, so that the step makes it in fp32."""
    seed: tuple[int, int]


class StochasticRounding:
    """Widens some of one optimizer's weights for a step, and rounds them back after it.

    `rounded` has the ids of the weights that this is for. From `widen` until `narrow` it holds what
    undoes the widening, and after an error or Ctrl-C `narrow` may be called at any time.
    """

    def __init__(self, rounded: Collection[int]) -> None:
        self._rounded = rounded
        self._widened: list[_Widened] = []
        self._places: dict[int, tuple[int, int]] = {}

    def applies_to(self, weight: torch.Tensor) -> bool:
        return id(weight) in self._rounded and weight.dtype in _DROPPED_BITS

    def batches(self, weights: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        """The weights in runs whose fp32 copies are small, unless one is large by itself."""
        batch: list[torch.Tensor] = []
        count = 0
        for weight in weights:
            size = weight.numel() if self.applies_to(weight) else 0
            if batch and count + size > ROUNDED_AT_ONCE:
                yield batch
                batch, count = [], 0
            batch.append(weight)
            count += size
        yield batch

    def widen(self, optimizer: torch.optim.Optimizer, weights: Sequence[torch.Tensor]) -> None:
        for weight in weights:
            if self.applies_to(weight) and weight.grad is not None:
                group, index = self._place_of(optimizer, weight)
                seed = (optimizer.param_groups[group].get(STEP_COUNT, 0), index)
                with plain_mode():
                    self._widen(weight, optimizer.state, seed)

    def _place_of(self, optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> tuple[int, int]:
        """The number of its group, and its own among all of the optimizer's weights."""
        if id(weight) not in self._places:
            self._places = {}
            for number, group in enumerate(optimizer.param_groups):
                for member in group["params"]:
                    self._places[id(member)] = (number, len(self._places))
        return self._places[id(weight)]

    def _widen(self, weight: Any, states: Any, seed: tuple[int, int]) -> None:
        wide = weight.detach().float().requires_grad_(weight.requires_grad)
        wide.grad = weight.grad.float()
        state = states.get(weight, {})
        narrow = {key: value for key, value in state.items() if _is_16_bits(value)}
        self._widened.append(_Widened(weight, wide, narrow, not state, seed))
        # Assigning to `.data` would make autograd forget the weight, which ends DDP's sync of it.
        torch_private.swap_contents(weight, wide)
        state.update({key: value.float() for key, value in narrow.items()})

    def narrow(self, optimizer: torch.optim.Optimizer) -> None:
        while self._widened:
            with plain_mode():
                self._narrow(optimizer, self._widened[-1])
            self._widened.pop()

    def _narrow(self, optimizer: torch.optim.Optimizer, widened: _Widened) -> None:
        weight, state = widened.weight, optimizer.state.get(widened.weight, {})
        if weight.dtype == torch.float32:
            torch_private.swap_contents(weight, widened.other)
        widened.other.grad = None
        round_into(weight, widened.other, _seed(*widened.seed, 0))
        follows_weight = not type(optimizer).__module__.startswith(_CHOOSE_THEIR_DTYPES)
        for slot, key in enumerate(sorted(state, key=str), start=1):
            value, target = state[key], widened.state.get(key)
            if type(value) is not torch.Tensor or value.dtype != torch.float32:
                continue
            if widened.is_new and follows_weight and value.ndim and value.shape == weight.shape:
                # Never fp16, in which a second moment is zero.
                target = torch.empty_like(value, dtype=torch.bfloat16)
            if target is not None:
                round_into(target, value, _seed(*widened.seed, slot))
                state[key] = target

    def count_step(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            group[STEP_COUNT] = group.get(STEP_COUNT, 0) + 1


def _is_16_bits(value: object) -> bool:
    return type(value) is torch.Tensor and value.dtype in _DROPPED_BITS


def _seed(step: int, index: int, slot: int) -> int:
    """The CPU's generator uses only the low 32 bits, so each number must reach those."""
    return (
        step * 0x9E3779B97F4A7C15 + index * 0xC2B2AE3D27D4EB4F + slot * 0x165667B19E3779F9
    ) % 2**63
