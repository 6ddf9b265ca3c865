"""Carrying out `workload.quantize`. This alone replaces Parameters, once, before any phase."""

from __future__ import annotations

import contextlib
import importlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from placement.errors import PlanError, first_line, quote
from placement.log import logger
from placement.plan.quantization import FP8
from placement.runtime.libraries import huggingface, peft, torch_private
from placement.runtime.libraries.quantizers import registry
from placement.runtime.modules.inventory import ComponentInventory, Inventory
from placement.runtime.modules.selectors import LiveParameters
from placement.runtime.offload import kinds
from placement.runtime.prepare.plain_state import PlainState


def layers_to_quantize(
    inventory: Inventory, component: ComponentInventory, method: str
) -> dict[str, nn.Linear]:
    """Its plain linear layers, by their weights' names. One that is quantised already has none.

    Adapters, tied weights, and what the model keeps in fp32 stay as they are.
    """
    if registry.has_quantized_weights(component.modules):
        return {}
    parameters = LiveParameters(component)
    spared = parameters.adapters.keys() | parameters.kept_in_fp32
    if method != FP8:  # As in transformers, which spares them from bitsandbytes alone.
        spared |= parameters.kept_from_fp16
    slots = {
        (id(ref.holder), ref.key): id(ref.tensor)
        for other in inventory.components.values()
        for ref in other.parameters
    }
    spared |= {key for key, count in Counter(slots.values()).items() if count > 1}
    # torch's attention module reads its layer's weight without calling the layer.
    attentions = [m for m in component.modules if isinstance(m, nn.MultiheadAttention)]
    spared |= {id(parameter) for module in attentions for parameter in module.parameters()}
    return {
        component.path(ref): ref.holder
        for ref in component.parameters
        if ref.key == "weight" and id(ref.tensor) not in spared
        if type(ref.holder).forward is nn.Linear.forward
    }


def check(
    inventory: Inventory, component: ComponentInventory, method: str, learning: Collection[int]
) -> None:
    """Refuse what cannot be done. `learning` has the ids of what learns in any phase."""
    name, layers = component.name, layers_to_quantize(inventory, component, method)
    if not layers:
        return
    way_out = "or take the component out of workload.quantize"
    for path, layer in layers.items():
        if id(layer.weight) in learning:
            raise PlanError(
                f"{name}: {quote(path)} would be quantised, and so cannot learn. Train a LoRA, "
                f"{way_out}."
            )
    if component.manager or kinds.running(component) or inventory.is_released(component):
        raise PlanError(
            f"{name!r} cannot be quantised while it is released, or while something else places "
            f"it. Quantise it before that, {way_out}."
        )
    for path, layer in layers.items():
        is_hooked = torch_private.has_forward_hooks(layer) or torch_private.forward_pre_hooks(layer)
        if method != FP8 and (is_hooked or "forward" in vars(layer)):
            raise PlanError(
                f"{name}: the layer of {quote(path)} has a hook or a replaced forward, which "
                f"{method} would lose. Add it after the Placer is built, use fp8, {way_out}."
            )
    for wrapper in peft.wrappers_around(component.modules, layers.values()):
        if not peft.is_plain_lora(wrapper):
            raise PlanError(
                f"{name!r} has a {type(wrapper).__module__} adapter, and only a LoRA can be "
                f"quantised under. Inject it in from_pretrained's `prepare`, {way_out}."
            )
    library = registry.quantizer_for(method).library
    try:
        importlib.import_module(library)
    except ImportError as error:
        raise PlanError(
            f"quantising {name!r} to {method} needs {library} ({first_line(error)}). Install it "
            f"with: pip install 'diffusion-placement[{library}]'"
        ) from None


def quantize(inventory: Inventory, component: ComponentInventory, method: str) -> None:
    """Quantise each layer where it lies, be that the meta device. The inventory is then stale."""
    layers = layers_to_quantize(inventory, component, method)
    if not layers:
        return
    quantizer = registry.quantizer_for(method)
    wrappers = peft.wrappers_around(component.modules, layers.values())
    slots: dict[nn.Module | None, list[tuple[nn.Module, str]]] = {}
    for parent in component.modules:
        for key, child in torch_private.own_children(parent).items():
            slots.setdefault(child, []).append((parent, key))
    for layer in layers.values():
        plain = layer.weight
        quantized = quantizer.quantize(layer, method)
        PlainState(tuple(plain.shape), plain.dtype).hook(quantized)
        for parent, key in slots.get(layer, ()):
            torch_private.own_children(parent)[key] = quantized
        # The inventory still refers to it, and all the plain weights would add up.
        plain.data, plain.grad = torch.empty(0, dtype=plain.dtype, device=plain.device), None
    for wrapper in wrappers:
        quantizer.convert_lora(wrapper, method)
    for root in component.roots:
        model = peft.base_model(root)
        _mark_quantized(model, quantizer.library)
        quantizer.tell_peft(model, method)
    logger.debug("%r: %d layers are quantised to %s", component.name, len(layers), method)


def is_ours(model: nn.Module) -> bool:
    """Whether `quantize` has been at this model."""
    return type(vars(model).get("hf_quantizer")).__module__.startswith("placement.")


def _mark_quantized(model: Any, library: str) -> None:
    from placement.runtime.libraries.quantizers.model_mark import DiffusersMark, TransformersMark

    mark = TransformersMark if huggingface.is_transformers(model) else DiffusersMark
    model.hf_quantizer = mark(library)


@contextlib.contextmanager
def guarding_prepare(name: str, module: nn.Module) -> Iterator[None]:
    """Around a `prepare`, which may have been written for a model that is not quantised."""
    packed = {key for key, weight in module.named_parameters() if registry.quantizer_of(weight)}
    if not packed:
        yield
        return

    def refuse_plain(_: nn.Module, state: Mapping[str, Any], *__: Any) -> None:
        # An int8 layer would take them, and round each value to a whole number.
        for key in state:
            if key in packed and not registry.is_quantized(state[key]):
                raise PlanError(f"{name}: {quote(key)} is quantised, and cannot take plain values.")

    try:
        with module.register_load_state_dict_pre_hook(refuse_plain):
            yield
    except Exception as error:
        error.add_note(
            f"{name!r} was quantised as it loaded, before its `prepare`. To load other weights, "
            f"pass loaders={{{name!r}: path}}. To train a whole layer, as modules_to_save does, "
            "load the model and add the adapter before you build the Placer."
        )
        raise
