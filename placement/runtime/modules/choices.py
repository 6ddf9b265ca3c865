"""What the script has decided for itself, and a phase leaves standing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from placement.runtime.libraries import peft
from placement.runtime.modules.inventory import ComponentInventory


class _Left(NamedTuple):
    """How a transition left one parameter of an adapter."""

    requires_grad: bool
    is_held: bool


class FrozenAdapters:
    """Knows which adapters the script froze while it left another learning.

    A phase may freeze them all, so it remembers how each transition left them, by module and key.
    Whatever differs from that is the script's doing.
    """

    def __init__(self) -> None:
        self._left: WeakKeyDictionary[Any, dict[str, _Left]] = WeakKeyDictionary()

    def find(self, component: ComponentInventory) -> set[int]:
        """The ids of the parameters that are to stay frozen."""
        active = [ref for ref in component.parameters if component.adapters.get(id(ref.tensor))]
        frozen = [ref for ref in active if not ref.tensor.requires_grad]
        names = peft.adapter_of_each(component.modules) if frozen else {}
        learning = {names.get(id(ref.tensor)) for ref in active if ref.tensor.requires_grad}
        held = set()
        for ref in frozen:
            left = self._left.get(ref.holder, {}).get(ref.key)
            if left is None:  # It may be part of an adapter, as LoRA-FA freezes each `lora_A`.
                is_held = bool(learning)
            elif left.requires_grad:
                is_held = bool(learning) and names[id(ref.tensor)] not in learning
            else:
                is_held = left.is_held
            if is_held:
                held.add(id(ref.tensor))
        return held if len(held) < len(active) else set()

    def note(self, components: Iterable[ComponentInventory]) -> None:
        """Call this after a transition, with the inventory from before it."""
        for component in components:
            for ref in component.parameters if component.adapters else ():
                if id(ref.tensor) not in component.adapters:
                    continue
                own, learns = self._left.setdefault(ref.holder, {}), ref.tensor.requires_grad
                was_held = ref.key in own and own[ref.key].is_held
                is_held = was_held or id(ref.tensor) in component.held_frozen
                own[ref.key] = _Left(learns, is_held and not learns)


def with_own_train(roots: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """The outermost modules whose `train()` is their own. It decides the modes inside them."""
    for module in roots:
        # transformers' only swaps kernels, which `huggingface.match_kernels_to_mode` does.
        author = getattr(type(module).train, "__module__", "")
        is_own = not author.startswith(("torch.", "transformers.modeling_utils"))
        if is_own or "train" in vars(module):
            yield module
        else:
            yield from with_own_train(module.children())
