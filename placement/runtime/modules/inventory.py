"""Finding every tensor that a component owns. The inventory is taken afresh each time."""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from placement.runtime.libraries import huggingface, peft, subclasses, torch_private, wrappers
from placement.runtime.libraries.quantizers.registry import is_quantisation_state
from placement.runtime.memory.devices import RELEASED_DEVICE
from placement.runtime.modules.hooks import HookSet

WEIGHT, BUFFER, ATTRIBUTE = "weight", "buffer", "attribute"
QUANTISATION, GRADIENT, OPTIMIZER = "quantisation", "gradient", "optimizer"

_MAX_NESTING = 6
_SEARCHED = (torch.Tensor, dict, list, tuple)
_BASE_KEYS = frozenset(vars(nn.Module()))
_BASE_FIELDS = len(_BASE_KEYS)
_ATOMS = frozenset(
    {bool, int, float, str, type(None), set, torch.dtype, torch.Size, types.FunctionType}
)


class TensorRef(NamedTuple):
    """A tensor, and the slot in which a module, an optimizer or an EMA holds it."""

    holder: Any
    key: str
    tensor: torch.Tensor
    kind: str
    owner: torch.Tensor | None = None
    """The parameter that this is the gradient, payload or state of."""


@attrs.define(slots=False, eq=False)
class ComponentInventory:
    """What one component holds at this moment."""

    name: str
    roots: list[nn.Module] = attrs.field(factory=list)
    """Its modules, out of any DDP or compile wrappers."""
    modules: list[nn.Module] = attrs.field(factory=list)
    parameters: list[TensorRef] = attrs.field(factory=list)
    others: list[TensorRef] = attrs.field(factory=list)
    hook_sets: set[HookSet] = attrs.field(factory=set)
    memos: list[Callable[[], None]] = attrs.field(factory=list)
    manager: str | None = None
    """The other library that places it, if one does."""
    under_ddp: bool = False

    @functools.cached_property
    def refs(self) -> list[TensorRef]:
        return self.parameters + self.others

    @functools.cached_property
    def tensors(self) -> list[torch.Tensor]:
        """The tensor of each of `held`. Mapping over flat lists keeps the loops out of Python."""
        return list(map(operator.itemgetter(2), self.refs))

    @functools.cached_property
    def ids(self) -> list[int]:
        return list(map(id, self.tensors))

    @functools.cached_property
    def adapters(self) -> dict[int, bool]:
        return peft.adapters(self.modules)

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

    def visible_parameters(self) -> Sequence[torch.Tensor]:
        """What `parameters()` gives, which adapters override to hide their frozen parts."""
        if all(type(root).parameters is nn.Module.parameters for root in self.roots):
            return self.tensors[: len(self.parameters)]
        return [parameter for root in self.roots for parameter in root.parameters()]


def scan(name: str, given: Sequence[nn.Module]) -> ComponentInventory:
    found = ComponentInventory(name)
    for module in given:
        while (inner := wrappers.wrapped(module)) is not None:
            found.modules.append(module)
            found.under_ddp |= wrappers.is_ddp(module)
            module = inner
        found.roots.append(module)
    _walk(found)
    return found


def _walk(found: ComponentInventory) -> None:
    # This loop is most of the cost of a transition that has nothing to move.
    add_parameter, parameter_type, new = found.parameters.append, nn.Parameter, tuple.__new__
    atoms, base, take = _ATOMS, _BASE_FIELDS, itertools.islice
    seen: dict[Any, None] = {None: None}
    stack: list[Any] = found.roots[::-1]
    while stack:
        module = stack.pop()
        if module in seen:
            continue
        seen[module] = None
        fields = module.__dict__
        if parameters := fields["_parameters"]:
            for key, tensor in parameters.items():
                if tensor is not None:
                    add_parameter(new(TensorRef, (module, key, tensor, WEIGHT, None)))
                    if type(tensor) is not parameter_type or tensor.grad is not None:
                        _scan_parameter(found, module, key, tensor)
        if fields["_buffers"]:
            for key, tensor in fields["_buffers"].items():
                found.others += tensors_in(module, key, tensor, BUFFER)
        # The last fields are those that the subclass added.
        if added := len(fields) - base:
            for key, value in take(reversed(fields.items()), abs(added)):
                if (kind := type(value)) in atoms:
                    continue
                if key in _BASE_KEYS:  # It set some before calling `Module.__init__`.
                    for early in fields.keys() - _BASE_KEYS:
                        _scan_attribute(found, module, early, fields[early])
                    break
                if kind is not tuple or not atoms.issuperset(map(type, value)):
                    _scan_attribute(found, module, key, value)
        if fields["_forward_pre_hooks"]:
            for hook in fields["_forward_pre_hooks"].values():
                hook_set, module_id = getattr(hook, "placement", (None, None))
                if hook_set is not None and module_id == id(module):
                    found.hook_sets.add(hook_set)
        if children := fields["_modules"]:
            stack += reversed(children.values())
    found.modules += list(seen)[1:]
    for cls in set(map(type, found.modules)):
        sharded, memos = _about_class(cls)
        found.memos += memos
        if sharded:
            found.manager = "FSDP"


@functools.lru_cache(maxsize=1024)
def _about_class(cls: type) -> tuple[bool, tuple[Callable[[], None], ...]]:
    return wrappers.is_sharded(cls), huggingface.memo_clearers(cls)


def _scan_parameter(
    found: ComponentInventory, module: nn.Module, key: str, tensor: torch.Tensor
) -> None:
    if type(tensor) is not nn.Parameter:
        kind = WEIGHT if subclasses.is_wrapper(tensor) else QUANTISATION
        for field, value in vars(tensor).items():
            found.others += tensors_in(module, f"{key}.{field}", value, kind, tensor)
    if tensor.is_leaf:
        found.others += tensors_in(module, f"{key}.grad", tensor.grad, GRADIENT, tensor)


def _scan_attribute(found: ComponentInventory, module: nn.Module, key: str, value: Any) -> None:
    if type(value) is dict and _ATOMS.issuperset(map(type, value.values())):
        return
    if isinstance(value, _SEARCHED):
        found.others += tensors_in(module, key, value, ATTRIBUTE)
    elif is_quantisation_state(value):
        found.others += tensors_in(
            module, key, value, QUANTISATION, torch_private.own_parameters(module).get("weight")
        )
    else:
        found.manager = found.manager or wrappers.offloader(key, value)


def tensors_in(
    holder: Any, key: str, value: Any, kind: str, owner: torch.Tensor | None = None, depth: int = 0
) -> Iterator[TensorRef]:
    """The tensors in a value, through containers, tensor subclasses and quantisation state."""
    items: Any = ()
    if isinstance(value, torch.Tensor):
        yield TensorRef(holder, key, value, kind, owner)
        if subclasses.is_wrapper(value):
            items = vars(value).items()
    elif isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif is_quantisation_state(value):
        items = vars(value).items()
    if depth < _MAX_NESTING:
        for field, item in items:
            if type(item) not in _ATOMS:
                yield from tensors_in(holder, f"{key}.{field}", item, kind, owner, depth + 1)


@attrs.frozen
class Inventory:
    """The holdings of every component, and of what is attached."""

    components: dict[str, ComponentInventory]
    attached: dict[str, ComponentInventory]
    released: dict[int, Any]
    """The record of each released tensor, by the tensor's id."""

    def everything(self) -> Iterator[ComponentInventory]:
        yield from self.components.values()
        yield from self.attached.values()

    def place(self, tensor: torch.Tensor) -> torch.device:
        return RELEASED_DEVICE if id(tensor) in self.released else tensor.device

    def is_released(self, component: ComponentInventory) -> bool:
        return bool(self.released) and any(
            id(ref.tensor) in self.released for ref in component.refs
        )
