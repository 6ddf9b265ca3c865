"""The arguments of one call of a denoiser, from the names in its `forward` and from its config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from placement.estimate.tracing.calls.denoisers import LAYOUTS, Denoiser
from placement.estimate.tracing.calls.factory import InputFactory, Inputs
from placement.estimate.tracing.calls.odd_inputs import ODD_INPUTS
from placement.models.trace_settings import NotTraced

_KINDS = ("floats", "mask", "indices", "rotary", "number")


def denoiser_inputs(model: Any, make: InputFactory) -> Inputs:
    """Every argument by its name, the latents first."""
    denoiser = Denoiser.of(model)
    if denoiser is None:
        raise NotTraced(f"the inputs of a {type(model).__name__} are not known")
    if "untraced" in denoiser.entry:
        raise NotTraced(denoiser.entry["untraced"])
    for name in denoiser.entry.get("arguments", ()):
        if name not in denoiser.parameters:
            raise denoiser.mistake(f"its forward has no argument {name!r}")
    sizes = denoiser.sizes(make.sizes)
    odd = ODD_INPUTS.get(denoiser.class_name)
    given = odd(denoiser.config, sizes, make) if odd else {}
    inputs = {}
    for index, name in enumerate(denoiser.parameters):
        rule = denoiser.rule_for(name) or (list(LAYOUTS[denoiser.layout]) if index == 0 else None)
        if name in given:
            inputs[name] = given[name]
        elif rule is None:
            if not denoiser.may_go_without(name):
                raise _unknown_shape(denoiser, name, "denoisers.json has no rule for it")
        elif (value := _follow(rule, name, denoiser, sizes, make)) is not None:
            inputs[name] = value
    if "return_dict" in denoiser.parameters:
        inputs["return_dict"] = False
    return inputs


def _follow(
    rule: Any, argument: str, denoiser: Denoiser, sizes: Mapping[str, int], make: InputFactory
) -> Any:
    """What a rule of `denoisers.json` gives. That is `None` if its `when` is not set."""
    if not isinstance(rule, Mapping):
        rule = {"floats": rule}
    kind, *others = [key for key in rule if key != "when"] or [None]
    if others or kind not in _KINDS or isinstance(rule[kind], list) == (kind == "number"):
        raise denoiser.mistake(
            f"the rule for {argument!r} must be a list of sizes, or have one of {', '.join(_KINDS)}"
        )
    if "when" in rule and not denoiser.setting(rule["when"]):
        return None

    def size(name: str | int) -> int:
        found = name if isinstance(name, int) else sizes.get(name) or denoiser.setting(name)
        if not isinstance(found, int):
            raise _unknown_shape(denoiser, argument, f"its config gives no number for {name!r}")
        return found

    if kind == "number":
        return size(rule[kind])
    maker = make if kind == "floats" else getattr(make, kind)
    return maker(*map(size, rule[kind]))


def _unknown_shape(denoiser: Denoiser, argument: str, why: str) -> NotTraced:
    return NotTraced(f"the shape of {denoiser.class_name}'s {argument!r} is not known: {why}")
