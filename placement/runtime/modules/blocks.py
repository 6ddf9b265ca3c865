"""Finding a model's repeated blocks from its structure alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

import torch
from torch import nn

from placement.runtime.libraries import peft, torch_private, wrappers
from placement.runtime.libraries.quantizers.registry import has_payload_in_buffers, is_payload
from placement.runtime.memory import spans
from placement.runtime.modules.inventory import ComponentInventory, Inventory, TensorRef

_CONTAINERS = (nn.ModuleList, nn.Sequential)


def find_blocks(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """The members of lists of like modules, the innermost that still hold most of the weights.

    That gives a transformer's layers, and a UNet's resnets and attention layers instead of its
    few, very unequal levels. A class that occurs only once is not a repeated block.
    """
    found = list(dict.fromkeys(block for root in roots for block in _search(root)))
    counts = Counter(map(_class_of, found))
    return [block for block in found if counts[_class_of(block)] > 1]


def _class_of(module: nn.Module) -> type[nn.Module]:
    """That of the module itself, also inside the wrapper from `torch.compile`."""
    return type(wrappers.unwrapped(module))


def _search(module: nn.Module) -> list[nn.Module]:
    if peft.is_adapter_layer(module):
        return []
    members = list(module.children())
    stack = isinstance(module, _CONTAINERS) and len(set(map(_class_of, members))) == 1
    found = []
    for member in members:
        inner = _search(member)
        if stack and _is_composite(member) and 2 * sum(map(_weight, inner)) <= _weight(member):
            inner = [member]
        found += inner
    return found


def _is_composite(module: nn.Module) -> bool:
    module = wrappers.unwrapped(module)
    if type(module).forward is nn.Module.forward or peft.is_adapter_layer(module):
        return False
    return any(_weight(child) for child in module.children())


def _weight(module: nn.Module) -> int:
    """Layers with weights. Unlike bytes, the count survives release, quantising and LoRA."""
    if peft.is_adapter_layer(module):
        return 1
    own = any(parameter is not None for parameter in torch_private.own_parameters(module).values())
    return (own or has_payload_in_buffers(module)) + sum(map(_weight, module.children()))


def streamable_by_block(
    inventory: Inventory, component: ComponentInventory, staying: Collection[int] = ()
) -> list[tuple[nn.Module, list[torch.Tensor]]]:
    """Each block, with the weights and quantisation state that it alone uses, less `staying`.

    Adapters stay on the device, since they may start to learn. So does what forward writes to:
    buffers, unless they are a quantised layer's payload, and weights that PEFT keeps merging into.
    """
    blocks = find_blocks(component.roots)
    home = {id(module): index for index, block in enumerate(blocks) for module in block.modules()}
    users: dict[int, set[int | None]] = {}
    for other in inventory.components.values():
        for ref in other.refs:
            if ref.kind != "attribute":
                index = home.get(id(ref.holder)) if other is component else None
                users.setdefault(id(ref.tensor), set()).add(index)
    resident = {*component.first_parameters(), *component.adapters, *staying}
    for layer in filter(peft.replaces_weights_every_forward, component.modules):
        resident.update(map(id, layer.parameters()))
    found: list[dict[int, torch.Tensor]] = [{} for _ in blocks]
    for ref in component.refs:
        index = home.get(id(ref.holder))
        if index is None or not is_part_of_a_weight(ref):
            continue
        shared = len(users[id(ref.tensor)]) > 1 or len(users.get(id(ref.weight), ())) > 1
        if not (shared or id(ref.weight) in resident):
            found[index][id(ref.tensor)] = ref.tensor
    _keep_aliases_together(inventory, component, found)
    return [(block, list(tensors.values())) for block, tensors in zip(blocks, found, strict=True)]


def is_part_of_a_weight(ref: TensorRef) -> bool:
    if ref.kind == "buffer":
        return is_payload(ref.holder, ref.tensor)
    # bitsandbytes' int8 layers note their last input's outliers there.
    return ref.kind in ("weight", "quantization") and ref.key != "state.idx"


def _keep_aliases_together(
    inventory: Inventory, component: ComponentInventory, found: list[dict[int, torch.Tensor]]
) -> None:
    home = {key: index for index, tensors in enumerate(found) for key in tensors}
    tensors = (ref.tensor for ref in component.refs if id(ref.tensor) not in inventory.released)
    for span in spans.group(filter(spans.has_bytes, tensors)):
        if len({home.get(id(tensor)) for tensor, _ in span.members}) > 1:
            for tensor, _ in span.members:
                if id(tensor) in home:
                    del found[home[id(tensor)]][id(tensor)]
