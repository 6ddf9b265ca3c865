"""Finding every tensor that a component owns. The inventory is taken afresh each time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import torch
from torch import nn

from placement.plan.roles import Roles
from placement.plan.state import Place
from placement.runtime.away.classes import plain_class
from placement.runtime.libraries import (
    huggingface,
    peft,
    subclasses,
    torch_parallel,
    torch_private,
    wrappers,
)
from placement.runtime.libraries.overrides import Override
from placement.runtime.libraries.quantizers.registry import is_quantization_state
from placement.runtime.libraries.torch_private import MODULE_FIELDS
from placement.runtime.memory.devices import Location
from placement.runtime.modules.components import LifeStage
from placement.runtime.modules.hooks import HookSet, hook_sets_on_root, own_pre_hooks

TensorKind = Literal["weight", "buffer", "attribute", "quantization", "gradient", "optimizer"]

_MAX_NESTING = 6
_CONTAINERS = (torch.Tensor, dict, list, tuple)
HOLDS_NO_TENSOR = frozenset({bool, int, float, str, type(None), torch.dtype, torch.Size, Override})


class TensorRef(NamedTuple):
    """A tensor, and the slot in which a module, an optimizer or an EMA holds it."""

    holder: Any
    key: str
    tensor: torch.Tensor
    kind: TensorKind
    owner: torch.Tensor | None = None
    """The parameter that this is the gradient, payload or state of."""

    @property
    def weight(self) -> torch.Tensor:
        """The parameter that this belongs to, or else the tensor itself."""
        return self.tensor if self.owner is None else self.owner

    @property
    def slots(self) -> MutableMapping[str, Any]:
        """For a parameter or a buffer, the table of its module in which it is found under `key`."""
        if self.kind == "buffer":
            return torch_private.own_buffers(self.holder)
        return torch_private.own_parameters(self.holder)


@attrs.define(slots=False, eq=False)
class ComponentInventory:
    """What one component holds at the moment of `scan`. It is not kept up to date.

    A tensor that is held twice is listed twice. The optimizers and the EMAs each have one of these
    too, with no modules.
    """

    name: str
    given: Sequence[nn.Module] = ()
    stage: LifeStage = LifeStage.GIVEN
    roots: list[nn.Module] = attrs.field(factory=list)
    """Its modules, out of any DDP or compile wrappers."""
    modules: list[nn.Module] = attrs.field(factory=list)
    parameters: list[TensorRef] = attrs.field(factory=list)
    others: list[TensorRef] = attrs.field(factory=list)
    """Buffers, gradients, payloads, quantisation state, and tensors in attributes."""
    hook_sets: set[HookSet] = attrs.field(factory=set)
    held_frozen: set[int] = attrs.field(factory=set)
    """The ids of the adapters' parameters that the script has frozen."""
    memos: list[Callable[[], None]] = attrs.field(factory=list)
    """Functions that clear the caches of its memoised methods."""
    manager: str | None = None
    """The other library that places it, if one does."""
    under_ddp: bool = False
    is_parallel: bool = False
    """Whether its Placer has `parallel` in force."""
    shards: list[torch_parallel.Shard] = attrs.field(factory=list)
    """The weights that `parallel: shard` has sharded."""
    follows: dict[int, list[torch.Tensor]] = attrs.field(factory=dict)
    """By the id of an optimizer or an EMA: the parameters that its ownerless tensors follow."""

    @property
    def is_prepared(self) -> bool:
        return self.stage is not LifeStage.UNPREPARED

    @property
    def is_sharded(self) -> bool:
        return bool(self.shards)

    @property
    def may_be_under_ddp(self) -> bool:
        """We may never be shown a trainer's own wrapper."""
        return not self.is_parallel and wrappers.process_group_is_active()

    @functools.cached_property
    def refs(self) -> list[TensorRef]:
        return self.parameters + self.others

    @functools.cached_property
    def adapters(self) -> dict[int, bool]:
        return peft.adapters(self.modules)

    def parameters_and_buffers(self) -> list[TensorRef]:
        return [*self.parameters, *(ref for ref in self.others if ref.kind == "buffer")]

    def learning(self, learns: Mapping[int, bool]) -> set[int]:
        """The ids of the parameters that will require grad, once `learns` has been applied."""
        weights = [ref.tensor for ref in self.parameters]
        return {id(weight) for weight in weights if learns.get(id(weight), weight.requires_grad)}

    def first_parameters(self) -> set[int]:
        """Their ids. A pipeline takes the device of a model's first parameter for the model's."""
        return {id(next(root.parameters(), None)) for root in self.roots}

    @functools.cached_property
    def _prefixes(self) -> dict[int, list[str]]:
        prefixes: dict[int, list[str]] = {}
        for root in self.roots:
            for path, module in root.named_modules(remove_duplicate=False):
                prefix = wrappers.original_name(f"{path}." if path else "")
                prefixes.setdefault(id(module), []).append(prefix)
        return prefixes

    def paths(self, ref: TensorRef) -> list[str]:
        """Every name of a slot within the component."""
        return [prefix + ref.key for prefix in self._prefixes.get(id(ref.holder), [""])]

    def path(self, ref: TensorRef) -> str:
        return self.paths(ref)[0]

    def module_name(self, module: nn.Module) -> str:
        """One of its modules' full name, for logs and profiles."""
        return f"{self.name}.{self._prefixes[id(module)][0]}".removesuffix(".")

    def visible_parameters(self) -> list[torch.Tensor]:
        """What `parameters()` gives, which adapters override to hide their frozen parts."""
        if all(type(root).parameters is nn.Module.parameters for root in self.roots):
            return [ref.tensor for ref in self.parameters]
        return [parameter for root in self.roots for parameter in root.parameters()]


def scan(name: str, given: Sequence[nn.Module]) -> ComponentInventory:
    found = ComponentInventory(name, given)
    for module in given:
        while (inner := wrappers.wrapped(module)) is not None:
            found.modules.append(module)
            found.under_ddp |= wrappers.is_ddp(module)
            module = inner
        found.roots.append(module)
        found.hook_sets.update(hook_sets_on_root(module))
    for module in _walk(found.roots):
        found.modules.append(module)
        _scan_module(found, module)
    for cls in {type(module) for module in found.modules}:
        found.memos += huggingface.memo_clearers(cls)
        if wrappers.is_sharded(cls) and not hasattr(cls, wrappers.SHARDED_BY_US):
            found.manager = "FSDP"
    return found


def _walk(roots: Sequence[nn.Module]) -> list[nn.Module]:
    """Each module once, in the order of `modules()`, which a class may have overridden."""
    seen: dict[nn.Module, None] = {}
    stack: list[nn.Module | None] = list(reversed(roots))
    while stack:
        module = stack.pop()
        if module is not None and module not in seen:
            seen[module] = None
            stack += reversed(list(torch_private.own_children(module).values()))
    return list(seen)


def _scan_module(found: ComponentInventory, module: nn.Module) -> None:
    for key, parameter in torch_private.own_parameters(module).items():
        if parameter is not None:
            _scan_parameter(found, module, key, parameter)
    for key, buffer in torch_private.own_buffers(module).items():
        found.others += tensors_in(module, key, buffer, "buffer")
    for key, value in vars(module).items():
        if key not in MODULE_FIELDS and type(value) not in HOLDS_NO_TENSOR:
            _scan_attribute(found, module, key, value)
    if hasattr(type(module), wrappers.SHARDED_BY_US):
        for shard in torch_parallel.shards_of(module):
            found.shards.append(shard)
            key = f"{shard.key}.padded"
            found.others.append(TensorRef(shard.holder, key, shard.padded, "weight", shard.weight))
    found.hook_sets.update(hook.owner for hook in own_pre_hooks(module))


def _scan_parameter(
    found: ComponentInventory, module: nn.Module, key: str, tensor: torch.Tensor
) -> None:
    found.parameters.append(TensorRef(module, key, tensor, "weight"))
    if plain_class(tensor) is not nn.Parameter:
        kind: TensorKind = "weight" if subclasses.is_wrapper(tensor) else "quantization"
        for field, value in subclasses.fields(tensor).items():
            found.others += tensors_in(module, f"{key}.{field}", value, kind, tensor)
    if tensor.is_leaf and tensor.grad is not None:
        found.others += tensors_in(module, f"{key}.grad", tensor.grad, "gradient", tensor)


def _scan_attribute(found: ComponentInventory, module: nn.Module, key: str, value: Any) -> None:
    if isinstance(value, _CONTAINERS):
        found.others += tensors_in(module, key, value, "attribute")
    elif is_quantization_state(value):
        weight = torch_private.own_weight(module)
        found.others += tensors_in(module, key, value, "quantization", weight)
    elif huggingface.is_model_helper(value):
        found.others += tensors_in(module, key, vars(value), "attribute")
    else:
        found.manager = found.manager or wrappers.offloader(key, value)


def tensors_in(
    holder: Any,
    key: str,
    value: Any,
    kind: TensorKind,
    owner: torch.Tensor | None = None,
    depth: int = 0,
) -> Iterator[TensorRef]:
    """The tensors in a value, through containers, tensor subclasses and quantisation state."""
    items: Any = ()
    if isinstance(value, torch.Tensor):
        yield TensorRef(holder, key, value, kind, owner)
        if subclasses.is_wrapper(value):
            items = subclasses.fields(value).items()
    elif isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif is_quantization_state(value):
        items = vars(value).items()
    if depth < _MAX_NESTING:
        for field, item in items:
            if type(item) not in HOLDS_NO_TENSOR:
                yield from tensors_in(holder, f"{key}.{field}", item, kind, owner, depth + 1)


@attrs.frozen
class Inventory:
    """What every component holds, and what the attached optimizers and EMAs hold."""

    components: dict[str, ComponentInventory]
    attached: dict[str, ComponentInventory]
    released: dict[int, Any]
    """The record of each released tensor, by the tensor's id."""
    roles: Roles = attrs.field(factory=Roles)
    streamed: Collection[int] = ()
    """The ids of the tensors that are being streamed. Those that are released are on disk."""

    def everything(self) -> Iterator[ComponentInventory]:
        yield from self.components.values()
        yield from self.attached.values()

    @property
    def sharded(self) -> set[int]:
        """The ids of the weights that `parallel: shard` has sharded."""
        return {id(each.weight) for found in self.components.values() for each in found.shards}

    def roots_in_role(self, role: str) -> list[nn.Module]:
        found = [each for name, each in self.components.items() if self.roles.of(name) == role]
        return [root for component in found for root in component.roots]

    def place(self, tensor: torch.Tensor) -> Location:
        return Place.RELEASED if id(tensor) in self.released else tensor.device

    def is_released(self, component: ComponentInventory) -> bool:
        """Whether it is off the card, as opposed to running with some blocks on disk."""
        keys = (id(ref.tensor) for ref in component.refs) if self.released else ()
        return any(key in self.released and key not in self.streamed for key in keys)
