"""The rules about parameters: what a selector matches, what learns, and which dtype each gets.

The Placer, the dry run and the tracer all ask here, so that they cannot disagree. Each describes
its components as `Parameters`, from live modules or from a table of names and shapes.

A parameter that two components share has the same key in both. It learns if either says so, it is
on the device if either wants it there, and the first component that casts it decides its dtype.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Protocol, TypeVar

from placement.errors import quote, unknown
from placement.plan.roles import Roles
from placement.plan.state import SELECTORS, State

Key = int
"""Stands for one parameter. For a live one, it is the id of its tensor."""
Where = TypeVar("Where")

_INSERTED_BY_PEFT = re.compile(r"^base_model\.model\.|(?<![^.])(base_layer|original_module)\.")


class Parameters(Protocol):
    """What the rules need to know about one component's parameters. Each is known by a key."""

    @property
    def keys(self) -> Set[Key]:
        """Every parameter."""

    @property
    def names(self) -> Mapping[Key, Sequence[str]]:
        """Each parameter's names within the component. A tied one has several."""

    @property
    def visible(self) -> Set[Key]:
        """What `parameters()` gives. Some adapters override that to hide their frozen parts."""

    @property
    def adapters(self) -> Mapping[Key, bool]:
        """PEFT's parameters, each with whether its adapter is active."""

    @property
    def adapter_biases(self) -> Set[Key]:
        """The model's own biases that PEFT trains together with an active adapter."""

    @property
    def token_tables(self) -> Set[Key]:
        """The embeddings whose rows are a text encoder's tokens."""

    @property
    def quantized(self) -> Set[Key]:
        """What is stored in a form that cannot learn."""

    @property
    def castable(self) -> Set[Key]:
        """What a cast could change: real floating-point weights that no other library manages."""

    @property
    def kept_in_fp32(self) -> Set[Key]:
        """What the model asks to keep in fp32, whatever the dtype of the rest."""

    @property
    def kept_from_fp16(self) -> Set[Key]:
        """What it asks to keep in fp32 only if the rest is fp16, as T5 does its `wo` layers."""


def original_name(name: str) -> str:
    """A parameter's name as it was before any adapter was injected."""
    return _INSERTED_BY_PEFT.sub("", name)


def select(parameters: Parameters, selectors: Collection[str]) -> set[Key]:
    """The parameters that any of the selectors matches."""
    found: set[Key] = set()
    if "all" in selectors:
        found.update(parameters.visible)
    if "lora" in selectors:
        found.update(key for key, active in parameters.adapters.items() if active)
        found.update(parameters.adapter_biases)
    if "embedding" in selectors:
        found.update(parameters.token_tables)
    if globs := [selector for selector in selectors if selector not in SELECTORS]:
        found.update(_match_globs(parameters, globs))
    return found


def _match_globs(parameters: Parameters, globs: Iterable[str]) -> Iterator[Key]:
    """A glob may give a parameter's name from before an adapter was injected, or from after."""
    matches = re.compile("|".join(map(fnmatch.translate, globs))).match
    for key, names in parameters.names.items():
        if any(matches(name) or matches(original_name(name)) for name in names):
            yield key


def unmatched_globs(parameters: Parameters, selectors: Iterable[str]) -> list[str]:
    """The globs that match nothing as yet. Injecting an adapter may give them a match."""
    globs = [selector for selector in selectors if selector not in SELECTORS]
    return [glob for glob in globs if not select(parameters, [glob])]


def matches_once_wrapped(parameters: Parameters, glob: str) -> bool:
    """Whether a glob could match one of these parameters after PEFT has renamed it."""
    for names in parameters.names.values():
        layer, _, key = names[0].rpartition(".")
        for inner in (key, f"base_layer.{key}", f"original_module.{key}"):
            renamed = [f"{layer}.{inner}", f"base_model.model.{layer}.{inner}"]
            if any(fnmatch.fnmatchcase(name, glob) for name in renamed):
                return True
    return False


def trainability(
    components: Mapping[str, Parameters], states: Mapping[str, State]
) -> dict[Key, bool]:
    """`requires_grad` for each parameter that the states speak of. The others stay as they are."""
    spoken_of: set[Key] = set()
    learning: set[Key] = set()
    for name, parameters in components.items():
        state = states.get(name, State())
        if state.trainable is not None:
            spoken_of |= parameters.keys
            learning |= select(parameters, state.trainable)
        elif state.requires_grad is not None:
            base_weights = parameters.visible - parameters.adapters.keys()
            if state.requires_grad:
                spoken_of |= base_weights
                learning |= base_weights
            else:
                spoken_of |= base_weights - parameters.adapter_biases
    return {key: key in learning for key in spoken_of}


def find_empty_selector(
    roles: Roles,
    components: Mapping[str, Parameters],
    states: Mapping[str, State],
    excused: Collection[str] = (),
) -> tuple[str, str] | None:
    """A component and a selector of its state that matches nothing, if there is such a pair.

    A match in any member of the role that has the same selector is enough. An `excused`
    component counts as a match, since its parameters are not known yet.
    """
    askers: dict[tuple[str, str], list[str]] = {}
    for name, state in states.items():
        if name in components or name in excused:
            for selector in state.selectors:
                askers.setdefault((roles.of(name) or name, selector), []).append(name)
    for (_, selector), names in askers.items():
        if not any(name in excused or select(components[name], [selector]) for name in names):
            return names[0], selector
    return None


def describe_empty_selector(name: str, parameters: Parameters, selector: str) -> str:
    start = f"the selector {quote(selector)} matches no parameter of {name!r}."
    if selector == "lora":
        return f"{start} Inject a PEFT adapter before building the Placer, and make it active."
    if selector in SELECTORS or not parameters.keys:
        return f"{start} Use 'none', or name the parameters with a glob."
    example = list(parameters.names.values())[-1][0]
    hint = unknown("selector", selector, SELECTORS).partition(". ")[2]
    return f"{start} A glob must match a whole name, such as {example!r}. {hint}"


def find_quantized_learner(
    components: Mapping[str, Parameters], learns: Mapping[Key, bool]
) -> tuple[str, str] | None:
    """A component and a parameter of it that is asked to learn and cannot, if there is one."""
    learning = {key for key, value in learns.items() if value}
    for name, parameters in components.items():
        if learning.isdisjoint(parameters.keys):
            continue
        if stuck := learning & parameters.quantized:
            return name, next(names[0] for key, names in parameters.names.items() if key in stuck)
    return None


def wanted_dtypes(
    roles: Roles,
    dtypes: Mapping[str, str],
    components: Mapping[str, Parameters],
    trainable: set[Key],
) -> dict[Key, str]:
    """The dtype of each parameter that a plan's `dtypes` cast, given what is `ever_trainable`."""
    wanted: dict[Key, str] = {}
    for name, parameters in components.items():
        frozen_dtype = roles.lookup(dtypes, name) or dtypes.get("frozen")
        wanted = casts(parameters, trainable, frozen_dtype, dtypes.get("trainable")) | wanted
    return wanted


def ever_trainable(
    components: Mapping[str, Parameters], phases: Iterable[Mapping[str, State]]
) -> set[Key]:
    """What is kept as a weight that learns: in `dtypes.trainable`, and never packed."""
    trainable: set[Key] = set()
    for states in phases:
        trainable.update(key for key, learns in trainability(components, states).items() if learns)
        for name, parameters in components.items():
            state = states.get(name, State())
            if state.requires_grad is not None:  # It leaves the adapters learning.
                trainable |= select(parameters, ["lora"])
            if "embedding" in state.selectors:  # The embeddings' output must suit the rest.
                trainable |= parameters.keys
    return trainable


def casts(
    parameters: Parameters,
    trainable: Set[Key],
    frozen_dtype: str | None,
    trainable_dtype: str | None,
) -> dict[Key, str]:
    """The dtype of each parameter of one component that is cast. `None` casts nothing."""
    if frozen_dtype is None and trainable_dtype is None:
        return {}
    wanted = {}
    for key in parameters.castable:
        dtype = trainable_dtype if key in trainable else frozen_dtype
        is_kept = key in parameters.kept_in_fp32
        is_kept |= dtype == "fp16" and key in parameters.kept_from_fp16
        # An adapter that was injected into such a module is not what the model asked to keep.
        if dtype and (not is_kept or key in parameters.adapters):
            wanted[key] = dtype
    return wanted


def most_demanding(places: Iterable[Where], host: Where, released: Where) -> set[Where]:
    """Where a tensor goes when it is wanted in several places.

    Any device comes before the host, and the host before a release. The result has more than one
    member only if two devices are asked for.
    """
    wanted = set(places)
    if devices := wanted - {host, released}:
        return devices
    return {host} if host in wanted else {released}
