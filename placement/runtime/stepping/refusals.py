"""The optimizers and runs that cannot be stepped in parts."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from placement.errors import PlanError, StateError, first_line
from placement.plan import stepping
from placement.runtime.libraries import wrappers
from placement.runtime.memory.devices import CPU
from placement.runtime.modules.optimizers import parameters_of
from placement.runtime.stepping.parts import Narrowing

_COUPLED = ("prodigy", "dadapt", "lbfgs")
_SEPARABLE_IN = ("torch.optim.", "transformers.optimization", "bitsandbytes.optim.")
_TOY_STEPS = 6

_causes = WeakKeyDictionary[torch.optim.Optimizer, str | None]()
_writes_unseen = WeakKeyDictionary[torch.optim.Optimizer, bool]()
_only_16_bits = WeakKeyDictionary[torch.optim.Optimizer, bool]()


def is_under_fp16(device: torch.device) -> bool:
    kind = device.type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16


def refuse_step_in_backward(optimizer: torch.optim.Optimizer, outer: Iterable[Any]) -> None:
    """`outer` has the wrappers that it was attached in, such as accelerate's."""
    if wrappers.process_group_is_active():
        raise StateError(f"step_in_backward {stepping.HIDDEN_FROM_DDP}.")
    dtypes = {parameter.dtype for parameter in parameters_of(optimizer)}
    for wrapper in outer:
        if getattr(wrapper, "scaler", None) is not None:
            dtypes.add(torch.float16)
        if getattr(getattr(wrapper, "gradient_state", None), "num_steps", 1) > 1:
            raise PlanError(f"step_in_backward {stepping.NO_ACCUMULATION}.")
    if torch.float16 in dtypes:
        raise PlanError(f"step_in_backward {stepping.NEEDS_SCALER}.")


def refuse_unless_separable(
    optimizer: torch.optim.Optimizer, switch: str, device: torch.device
) -> None:
    """Refuse an optimizer that would give other results in parts, which `switch` asks for."""
    if cause := why_not_in_parts(optimizer, device):
        raise PlanError(
            f"{switch} steps the optimizer in parts, but {type(optimizer).__name__} {cause}. Use "
            "another optimizer, or stream_trainable alone: the CPU then steps it whole."
        )


def refuse_for_shards(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    if cause := why_not_in_parts(optimizer, device):
        raise PlanError(
            f"`parallel: shard` steps the optimizer in parts, but {type(optimizer).__name__} "
            f"{cause}. Use another optimizer, or `parallel: replicate`."
        )


def why_not_in_parts(optimizer: torch.optim.Optimizer, device: torch.device) -> str | None:
    if _has_settings_by_position(optimizer):  # These may be registered at any time.
        return "has settings that bitsandbytes looks up by a parameter's position"
    if optimizer not in _causes:
        _causes[optimizer] = _why_coupled(optimizer, device)
    return _causes[optimizer]


def _has_settings_by_position(optimizer: torch.optim.Optimizer) -> bool:
    """Its overrides for modules become such settings in the first step."""
    manager = getattr(optimizer, "mng", None)
    if getattr(manager, "index2config", None):
        return True
    overrides = getattr(manager, "module_weight_config_triple", ())
    overridden = {id(getattr(module, name)) for module, name, _ in overrides}
    return bool(overridden) and not overridden.isdisjoint(map(id, parameters_of(optimizer)))


def _why_coupled(optimizer: torch.optim.Optimizer, device: torch.device) -> str | None:
    cls = type(optimizer)
    if any(name in cls.__name__.lower() for name in _COUPLED):
        return "couples its parameters"
    if cls.__module__.startswith(_SEPARABLE_IN):
        return None
    try:
        whole = _train_toys(optimizer, device, in_parts=False)
        in_parts = _train_toys(optimizer, device, in_parts=True)
    except Exception as error:
        return f"could not be tried on toy parameters ({first_line(error)})"
    if not torch.allclose(whole.values, in_parts.values, rtol=0, atol=0, equal_nan=True):
        return "couples its parameters: toy ones end otherwise in parts than whole"
    return None


def writes_gradients_unseen(optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    """Whether its step may change a gradient and not its version: by `.data`, or in a kernel."""
    if getattr(optimizer, "grad_scale", None) is not None:  # A fused step then unscales them.
        return True
    if type(optimizer).__module__.startswith(_SEPARABLE_IN):
        return False
    if optimizer not in _writes_unseen:
        _writes_unseen[optimizer] = _train_toys(optimizer, device, False).changed_gradients
    return _writes_unseen[optimizer]


def takes_only_16_bits(optimizer: torch.optim.Optimizer) -> bool:
    """Such an optimizer was written for those weights, and keeps their updates in its own way."""
    if type(optimizer).__module__.startswith(_SEPARABLE_IN):
        return False
    if optimizer not in _only_16_bits:
        works = [_runs(optimizer, dtype) for dtype in (torch.float32, None)]
        _only_16_bits[optimizer] = works == [False, True]
    return _only_16_bits[optimizer]


def _runs(optimizer: torch.optim.Optimizer, dtype: torch.dtype | None) -> bool:
    try:
        _train_toys(optimizer, parameters_of(optimizer)[0].device, False, dtype)
    except Exception:
        return False
    return True


class _Trial(NamedTuple):
    values: torch.Tensor
    changed_gradients: bool


def _train_toys(
    like: torch.optim.Optimizer,
    device: torch.device,
    in_parts: bool,
    dtype: torch.dtype | None = None,
) -> _Trial:
    """The final values of a few parameters, under a new optimizer with the same settings.

    Their gradients differ in size and keep their direction, so that a shared norm is past any
    threshold, and a shared step size grows.
    """
    indices = [] if device == CPU else [device.index]
    with (
        torch.random.fork_rng(indices, device_type=device.type),
        torch.inference_mode(False),
        warnings.catch_warnings(action="ignore"),
    ):
        generator = torch.Generator().manual_seed(0)
        groups = [_toy_group(group, generator, device, dtype) for group in like.param_groups[:4]]
        toys = [toy for group in groups for toy in group["params"]]
        gradients = [toy.detach().sign() * 4 ** (n % 4) for n, toy in enumerate(toys)]
        optimizer = _like(like, groups)
        for step in range(_TOY_STEPS):
            given = [each * (1 + (n + 1) * step % 3) for n, each in enumerate(gradients)]
            for toy, gradient in zip(toys, given, strict=True):
                toy.grad = gradient.clone()
            for toy in toys if in_parts else ():
                Narrowing().step(optimizer, [toy])
                toy.grad = None
            optimizer.step()
    pairs = zip(toys, given, strict=True)
    has_changed = any(t.grad is not None and not torch.equal(t.grad, g) for t, g in pairs)
    return _Trial(torch.cat([toy.detach().flatten().cpu().float() for toy in toys]), has_changed)


def _toy_group(
    group: dict[str, Any],
    generator: torch.Generator,
    device: torch.device,
    dtype: torch.dtype | None,
) -> dict[str, Any]:
    """Three small parameters, with as many dimensions as the group's own first ones."""
    toys = []
    for index, real in enumerate((group["params"] * 3)[:3]):
        shape = [16 * (index + 1), 16, 2, 2, 2][: real.ndim]
        values = torch.randn(shape, generator=generator) / 1000
        toys.append(nn.Parameter(values.to(device, dtype or real.dtype)))
    settings = {key: value for key, value in group.items() if _is_a_setting(value)}
    if settings.get("lr") == 0:  # A warm-up starts there, and nothing would move.
        settings["lr"] = settings.get("initial_lr") or 1e-3
    return settings | {"params": toys}


def _is_a_setting(value: object) -> bool:
    return not isinstance(value, torch.Tensor | nn.Module | list)


def _like(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """A new one, built with the settings and attributes that are named as its arguments are."""
    known = vars(optimizer) | optimizer.defaults
    names = list(inspect.signature(type(optimizer)).parameters)[1:]
    arguments = {name: known[name] for name in names if name in known}
    cls: Any = type(optimizer)
    new: torch.optim.Optimizer = cls(
        groups, **{name: None if isinstance(v, nn.Module) else v for name, v in arguments.items()}
    )
    getattr(new, "train", lambda: None)()  # Schedule-free optimizers step only in this mode.
    return new
