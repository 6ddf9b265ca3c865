"""Tensors that lie in RAM and count as on the card: streamed, or waiting on demand.

See [Note: marked tensors]. What is computed from such tensors alone is computed on the host, and is
marked too. Where one meets a tensor that is on the card, it is copied there for that operation.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.away import classes
from placement.runtime.away.classes import Function, call_with, name_of, tensors_among
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.torch_parallel import is_dtensor
from placement.runtime.libraries.torch_private import as_stored
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.transfers import synchronize

_CONVERSIONS = frozenset({"to", "cpu", "cuda", "xpu"})
_ON_ITSELF = frozenset({"data=", "grad=", "backward"})
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_EXPOSING = frozenset(
    "data_ptr const_data_ptr untyped_storage storage _typed_storage __dlpack__".split()
)
_exposed = weakref.WeakSet[torch.UntypedStorage]()
"""The storages that those have given out. That outlasts the marks, which each transition renews."""


class OnHost:
    """Marks host tensors as belonging on the card `home`, and answers every use of them.

    `weights` has the ids of those that a plan keeps in RAM, whatever is assigned to them.
    `wait_for_copies` makes the host wait for those in flight. `add_gradient` takes what backward
    finds for such a weight through a use on the host. With `stays`, `.to(home)` moves nothing. That
    is for clones, such as an EMA's, which the card has no more room for than for the weights.
    """

    def __init__(
        self,
        home: torch.device,
        weights: Collection[int] = (),
        wait_for_copies: Callable[[], None] = lambda: None,
        add_gradient: Callable[[torch.Tensor, torch.Tensor], None] = lambda weight, gradient: None,
        stays: bool = False,
    ) -> None:
        self.home, self.weights, self._stays = home, weights, stays
        self.wait_for_copies, self.add_gradient = wait_for_copies, add_gradient
        self.shows_home = False
        """Whether `.device` says `home`, as that of a model's first parameter must."""
        self.note_alias: Callable[[], None] = lambda: None
        """Is told of each `.data` and `detach`, which wait for no copy."""
        self._classes: dict[type, type] = {}
        self._parked: dict[int, list[weakref.ref[torch.Tensor]]] = {}
        """The weights that the script has moved to the CPU, each with the aliases taken since."""

    def mark(self, tensor: torch.Tensor) -> torch.Tensor:
        """A quantised weight, whose class is its library's, is left as it is."""
        plain = type(tensor)
        if plain in (torch.Tensor, nn.Parameter) and self.home != CPU and tensor.is_cpu:
            if plain not in self._classes:
                self._classes[plain] = classes.marked_class(
                    plain, self._call, on_host=self, **_METHODS
                )
            tensor.__class__ = self._classes[plain]
        return tensor

    def note_move(self, weight: torch.Tensor, place: torch.device) -> None:
        """What is taken of a weight between `model.cpu()` and `model.to(card)` ends as a copy."""
        if place == CPU:
            self._parked.setdefault(id(weight), [])
            return
        for reference in self._parked.pop(id(weight), ()):
            if (alias := reference()) is not None:
                classes.unmark(alias)
                alias.data = alias.clone()

    def _call(
        self, func: Function, types: Sequence[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if classes.needs_no_values(func):
            if self.shows_home and name_of(func) == "device" and id(args[0]) in self.weights:
                return self.home
            with as_stored():
                return func(*args, **kwargs)
        if any(hasattr(cls, "is_absent") for cls in types):
            return NotImplemented  # Its class reads it, and then calls again.
        if any(hasattr(cls, "answers_before_marks") for cls in types):
            return NotImplemented  # It calls this again, without its own class.
        if any(_answers_for_itself(cls) for cls in types):
            return self._beside_another_subclass(func, args, kwargs)
        with as_stored():
            name = name_of(func)
            if name in classes.ALIASING or (name == "grad" and func is not torch.autograd.grad):
                alias = func(*args, **kwargs)
                if name == "detach":
                    self.note_alias()
                if name == "detach" and torch_private.is_making_a_parameter():
                    alias.__class__ = type(args[0])
                elif name != "grad" and id(args[0]) in self._parked:
                    self._parked[id(args[0])].append(weakref.ref(alias))
                return None if alias is None else self.mark(alias)
            tensors = tensors_among([*args, *kwargs.values()])
            wait_for_copies(tensors)
            if name in _EXPOSING:
                _exposed.add(args[0].untyped_storage())
            if func is torch.autograd.grad:
                _refuse_gradients_of_weights(tensors)
            if (
                torch.is_grad_enabled()
                and any(map(_is_a_learner, tensors))
                and name not in _ON_ITSELF
            ):
                return self._call_on_stand_ins(func, args, kwargs)
            if name in _CONVERSIONS and is_on_host(args[0]):
                return self._convert(func, args, kwargs)
            if name in ("data=", "grad="):
                return self._assign(func, name, args[0], args[1])
            if name == UNSCALE:  # A GradScaler has sent its scale down without waiting for it.
                synchronize(self.home)
            return self.compute(func, args, kwargs, tensors)

    def _call_on_stand_ins(
        self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """For a term of the loss that reads a weight, which may be on the card by its backward."""

        def stand_in(tensor: Any) -> torch.Tensor:
            if not _is_a_learner(tensor):
                return tensor  # type: ignore[no-any-return]
            answerer = type(tensor).on_host
            leaf = tensor.detach().requires_grad_()
            leaf.register_hook(functools.partial(answerer.add_gradient, tensor))
            stand_ins[id(leaf)] = tensor
            return answerer.mark(leaf)  # type: ignore[no-any-return]

        stand_ins: dict[int, torch.Tensor] = {}
        result = call_with(stand_in, lambda *a, **k: self._call(func, (), a, k), args, kwargs)
        return stand_ins.get(id(result), result)

    def compute(
        self,
        func: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        tensors: list[torch.Tensor],
    ) -> Any:
        """Call `func` where the tensor that it writes lies, or else on the card if any is there."""
        name = name_of(func)
        card = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
        if card is None or card.type == "meta" or name in ("backward", "grad"):
            result = func(*args, **kwargs)
        elif name.startswith("_foreach_"):
            result = _one_by_one(func, args, kwargs)
        else:
            targets = classes.written_by(name, args, kwargs)
            place = targets[0].device if targets else card
            result = call_with(functools.partial(_brought_to, place), func, args, kwargs)
        if kwargs.get("device") is None:
            inputs = set(map(id, tensors))
            for tensor in tensors_among([result]):
                if id(tensor) not in inputs:
                    self._heir(name, tensor).mark(tensor)
        return result

    def _heir(self, name: str, result: torch.Tensor) -> OnHost:
        """Who answers for a result. Only a view can be the end of a copy that is in flight."""
        if self._stays or torch_private.is_view(result):
            return self
        return clones_for(self.home) if name == "clone" else results_for(self.home)

    def _convert(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`.to()` and its short forms. Empty tensors show where the call would put this one."""
        tensor = args[0]

        def tried_from(place: torch.device) -> torch.Tensor:
            def stand_in(real: torch.Tensor) -> torch.Tensor:
                device = place if real is tensor else self.home if is_on_host(real) else real.device
                return torch.empty([0] * max(real.ndim, 1), dtype=real.dtype, device=device)

            tried: torch.Tensor = call_with(stand_in, func, args, kwargs)
            return tried

        wanted = tried_from(self.home)
        options = {key: kwargs[key] for key in kwargs.keys() & {"copy", "memory_format"}}
        if wanted.is_cpu:
            return tensor.to(wanted.dtype, **options | {"copy": True})
        if wanted.device == self.home and (self._stays or tried_from(CPU).is_cpu):
            return self.compute(torch.Tensor.to, (tensor, wanted.dtype), options, [tensor])
        # It blocks, since the host may write the tensor next.
        return tensor.to(wanted.device, wanted.dtype, **options)

    def _assign(self, func: Function, name: str, tensor: torch.Tensor, value: Any) -> None:
        if value is not None and is_on_host(tensor):
            if name == "grad=" or _is_a_weight(tensor):
                value = value.cpu()
            elif not value.is_cpu:  # It is a copy of a weight, and its owner moves it.
                classes.unmark(tensor)
        elif value is not None and not tensor.is_cpu:
            value = value.to(tensor.device)
        func(tensor, value)

    def _beside_another_subclass(
        self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Call again with plain tensors, so that the other class, such as torchao's, answers."""
        with as_stored():
            tensors = tensors_among([*args, *kwargs.values()])
            wait_for_copies(tensors)
            place = next((tensor.device for tensor in tensors if not tensor.is_cpu), CPU)
            if targets := classes.written_by(name_of(func), args, kwargs):
                place = targets[0].device
            ours = [tensor for tensor in tensors if classes.is_marked(tensor)]
            plain = {id(t): t.as_subclass(torch.Tensor).to(place) for t in ours}
        return call_with(lambda tensor: plain.get(id(tensor), tensor), func, args, kwargs)


@functools.cache
def results_for(home: torch.device) -> OnHost:
    return OnHost(home)


@functools.cache
def clones_for(home: torch.device) -> OnHost:
    return OnHost(home, stays=True)


def is_on_host(tensor: Any) -> bool:
    """Whether it is marked as in RAM and counting as on the card."""
    return hasattr(type(tensor), "on_host") and bool(tensor.is_cpu)


def is_exposed(tensor: torch.Tensor) -> bool:
    """Whether a script has had its storage or its address. Call this under `as_stored`."""
    return tensor.untyped_storage() in _exposed


def wait_for_copies(tensors: Iterable[Any]) -> None:
    """Make the host wait until it may read and write these."""
    for cls in set(map(type, tensors)):
        if hasattr(cls, "on_host"):
            cls.on_host.wait_for_copies()


def _answers_for_itself(cls: type) -> bool:
    return cls is not torch.Tensor and not classes.is_marked_class(cls)


def _brought_to(place: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """A host tensor of the script's own stays, as it would beside tensors on the card."""
    may_move = place == CPU or is_on_host(tensor) or is_dtensor(tensor)
    return tensor.to(place) if may_move else tensor


def _one_by_one(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An operation on lists, each of whose rows is computed where its first tensor lies."""
    results: list[torch.Tensor] = []
    for index, first in enumerate(args[0]):
        row = [[arg[index]] if isinstance(arg, list | tuple) else arg for arg in args]
        result = call_with(functools.partial(_brought_to, first.device), func, row, kwargs)
        results += result or ()
    return results


def _is_a_weight(tensor: Any) -> bool:
    return is_on_host(tensor) and id(tensor) in type(tensor).on_host.weights


def _is_a_learner(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and _is_a_weight(tensor)


def _refuse_gradients_of_weights(tensors: list[Any]) -> None:
    """See [Note: a gradient for each call]."""
    if any(map(_is_a_learner, tensors)):
        raise StateError(
            "autograd.grad cannot reach a weight that is streamed or waits on demand, as under "
            "stream_trainable. Call backward(), and read the weight's .grad."
        )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """An unmarked tensor over the same memory, with the same attributes."""
    wait_for_copies([tensor])
    with as_stored():
        plain = tensor.detach().requires_grad_(tensor.requires_grad)
    if classes.plain_class(tensor) is nn.Parameter:
        plain = nn.Parameter(plain, plain.requires_grad)
    vars(plain).update(vars(tensor))
    return plain


def _deep_copy(tensor: Any, memo: dict[int, Any]) -> torch.Tensor:
    """A copy of a model runs too: each of its weights goes up for the operation that needs it."""
    answerer = results_for if isinstance(tensor, nn.Parameter) else clones_for
    return answerer(type(tensor).on_host.home).mark(copy.deepcopy(_plain(tensor), memo))


def _data(tensor: Any) -> Any:
    """A write through `.data` counts as no version, so it is noted even under `as_stored`."""
    type(tensor).on_host.note_alias()
    return _DATA.__get__(tensor)


_DATA: Any = torch.Tensor.data
# These go by the class itself. What is saved holds plain tensors.
_METHODS: dict[str, Any] = {
    "data": property(_data, _DATA.__set__),
    "__deepcopy__": _deep_copy,
    "__reduce_ex__": lambda tensor, protocol: _plain(tensor).__reduce_ex__(protocol),
    "__repr__": lambda tensor: repr(_plain(tensor)),
    "__format__": lambda tensor, spec: format(_plain(tensor), spec),
}
