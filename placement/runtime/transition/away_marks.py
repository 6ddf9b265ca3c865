"""What makes one component's tensors that are away behave as if they were on the card.

See [Note: marked tensors], in `away/classes.py`. Marks come off before a transition moves anything,
and go on again after it.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from placement.errors import StateError
from placement.runtime.away import classes, on_host
from placement.runtime.libraries import overrides, subclasses, torch_private, wrappers
from placement.runtime.libraries.quantizers.packed import PackedWeight
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.loading.read_back import ReadBack, released_weight
from placement.runtime.loading.released import released_tensors
from placement.runtime.memory import devices, spans
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.hooks import HookSet, WeakCallback, hook_sets_on_root
from placement.runtime.modules.inventory import ComponentInventory
from placement.runtime.offload import kinds
from placement.runtime.offload.gradients import add_after_backward
from placement.runtime.offload.on_demand import OnDemand
from placement.runtime.offload.streamer import Streamer
from placement.runtime.stepping.stepper import Stepper

Convert = Callable[[torch.Tensor], torch.Tensor]


def lift(components: Iterable[ComponentInventory]) -> None:
    for component in components:
        while marks := AwayMarks.among(component.hook_sets):
            marks.close()
            component.hook_sets.remove(marks)


def put_on(components: Iterable[ComponentInventory], accelerator: torch.device) -> None:
    """Mark whatever is away now. Nothing of these components may be marked already."""
    for component in components:
        marks = AwayMarks(component, kinds.home_of(component) or accelerator)
        if marks.is_needed:
            marks.open(component)


def hand_over(components: Iterable[ComponentInventory]) -> None:
    """The Placer is closed, so `model.to(device)` is to read a released model back."""
    for component in components:
        for marks in AwayMarks.all_among(component.hook_sets):
            marks.has_a_plan = False


def release_what_was_read(root: nn.Module) -> None:
    if marks := AwayMarks.among(hook_sets_on_root(root)):
        marks.released.reset()


class AwayMarks(HookSet):
    """The marks on one component's tensors, and overrides on the modules that hold them.

    One override keeps `module.to()` from moving what the plan has placed, and the inventory finds
    this set through it. The others guard `save_pretrained`, and merging into a quantised weight.
    """

    def __init__(self, component: ComponentInventory, home: torch.device) -> None:
        super().__init__()
        self._name, self._home = component.name, home
        gone = released_tensors([component])
        own = [gone[id(ref.tensor)] for ref in component.refs if id(ref.tensor) in gone]
        self._records = list(dict.fromkeys(own))
        self._was_loaded = bool(Streamer.among(component.hook_sets)) or any(
            record.fingerprint is not None for record in self._records
        )
        """Until then, a cast decides what it is loaded as."""
        self._sources = {record.recipe.source for record in self._records}
        self._waiting = [t for t in _waiting_on_host(component) if id(t) not in gone]
        absent = [record.recipe.ref.tensor for record in self._records]
        absent += [tensor for record in self._records for tensor, _ in record.span.members]
        self._away = {id(tensor): tensor for tensor in (*self._waiting, *absent)}
        streamer = Streamer.among(component.hook_sets)
        self._streamer = weakref.ref(streamer) if streamer else lambda: None
        self.steppers = weakref.WeakSet(Stepper.all_among(component.hook_sets))
        """Those of the component's optimizers. The engine adds any that come later."""
        # A marked class lives until the collector runs, so it must not keep the streamer alive.
        wait = WeakCallback(streamer.wait_for_copies) if streamer else lambda: None
        self.released = ReadBack(self._records, home, wait)
        if streamer:
            streamer.release_what_was_read = WeakCallback(self.released.reset)
        self.has_a_plan = True
        """False once the Placer is closed. The script then says where the weights go."""
        add_gradient = functools.partial(add_after_backward, self.steppers)
        self._on_host = on_host.OnHost(home, set(self._away), wait, add_gradient)
        if streamer:
            self._on_host.note_alias = WeakCallback(streamer.kept.drop)
        weights = [ref.tensor for ref in component.parameters]
        self._wrappers = [
            weight for weight in weights if quantizer_of(weight) and subclasses.is_wrapper(weight)
        ]

    @property
    def is_needed(self) -> bool:
        return bool(self._away or (self._wrappers and wrappers.process_group_is_active()))

    def open(self, component: ComponentInventory) -> None:
        component.hook_sets.add(self)
        holders = [ref.holder for ref in component.refs if id(ref.tensor) in self._away]
        for module in dict.fromkeys([*component.roots, *holders]):
            if not hook_sets_on_root(module):  # Another component may share it.
                self.will_hook(module)
                overrides.add(module, torch_private.CONVERT, self._convert, self)
        for ref in component.parameters:
            quantizer = quantizer_of(ref.tensor)
            if id(ref.tensor) in self._away and quantizer and quantizer.saves_by_exact_class:
                self.hook_saving_and_loading(ref.holder, _bring_weights)
        for layer in filter(self._wraps_a_packed_weight, component.modules):
            self.will_hook(layer)
            overrides.add(layer, "merge", self._merge, self)
        for root in component.roots:
            if hasattr(type(root), "save_pretrained"):
                overrides.add(root, "save_pretrained", self._save_pretrained, self)
            if self._wrappers:  # DDP cannot broadcast them, and they are the same on every rank.
                self.hide_from_ddp(root, self._wrappers)
        self.released.mark()
        streamed = kinds.streamed([component])
        for tensor in self._waiting:
            # A streamed buffer is a quantised layer's payload, which only that layer reads.
            if isinstance(tensor, nn.Parameter) or id(tensor) not in streamed:
                self._on_host.mark(tensor)

    def close(self) -> None:
        self._unmark(self._away.values())
        self._on_host.weights = ()
        super().close()

    @staticmethod
    def _unmark(tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            classes.unmark(tensor)
            if tensor.is_leaf and tensor.grad is not None:
                classes.unmark(tensor.grad)

    # `module.to()`, `.cuda()`, `.half()` and their like.

    def _convert(
        self,
        module: nn.Module,
        convert_all: Callable[..., Any],
        convert: Convert,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A tensor that is away is cast where it lies, and torch does not see it."""
        tables = (torch_private.own_parameters(module), torch_private.own_buffers(module))
        if not self.has_a_plan and self._names_a_device(convert):
            self._load_for_good([tensor for table in tables for tensor in table.values()])
        slots = [
            (table, key, t) for table in tables for key, t in table.items() if id(t) in self._away
        ]
        for _, _, tensor in slots:
            self._cast(tensor, convert)
        try:
            for table, key, _ in slots:
                table[key] = None
            return convert_all(convert, *args, **kwargs)
        finally:
            for table, key, tensor in slots:
                table[key] = tensor

    def _names_a_device(self, convert: Convert) -> bool:
        places = (devices.CPU, self._home)
        return len({convert(torch.empty(0, device=place)).device for place in places}) == 1

    def _load_for_good(self, tensors: Iterable[torch.Tensor | None]) -> None:
        for tensor in tensors:
            if tensor is not None and id(tensor) in self._away:
                self.released.bring_for_good(tensor)
                classes.unmark(tensor)
                del self._away[id(tensor)]

    def _cast(self, tensor: torch.Tensor, convert: Convert) -> None:
        shape = [0] + [2] * (tensor.ndim - 1)
        sample = torch.empty(shape, dtype=tensor.dtype, device=self._home)
        wanted = convert(sample)
        if devices.is_accelerator(wanted.device) and wanted.device != self._home:
            raise StateError(
                f"{self._name!r} has weights that the plan keeps off {self._home}, so it cannot be "
                f"moved to {wanted.device}. Give it that device in the plan."
            )
        place = convert(torch.empty(shape, dtype=tensor.dtype, device=devices.CPU)).device
        if place == wanted.device:
            self._on_host.note_move(tensor, place)
        is_channels_last = wanted.ndim == 4 and wanted.stride(1) == 1
        if wanted.dtype == tensor.dtype and not is_channels_last:
            return
        if isinstance(tensor, PackedWeight):  # Only what it is unpacked to changes.
            torch_private.set_wrapper_device(tensor, tensor.device, wanted.dtype)
            return
        streamer = self._streamer()
        if streamer and streamer.cast_if_bound(tensor, wanted.dtype):
            return
        if weight := released_weight(tensor):
            if not is_channels_last and weight.cast(wanted.dtype, self._was_loaded):
                return
            weight.bring(holds=True)
        self._on_host.wait_for_copies()
        layout = torch.channels_last if is_channels_last else torch.preserve_format
        with plain_mode():
            spans.cast(tensor, wanted.dtype, layout)

    # Merging an adapter.

    def _wraps_a_packed_weight(self, layer: nn.Module) -> bool:
        base = dict(torch_private.own_children(layer).items()).get("base_layer")
        weight = None if base is None else torch_private.own_weight(base)
        if isinstance(weight, PackedWeight):  # It refuses any write by itself.
            return False
        return id(weight) in self._away and bool(quantizer_of(weight)) and hasattr(layer, "merge")

    def _merge(self, layer: Any, merge: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """It would replace the weight by a new one, of which nothing would know."""
        if layer.base_layer.weight.is_cpu and not all(p.is_cpu for p in layer.parameters()):
            raise StateError(
                f"{self._name!r} is quantised and its weights are off the card, so an adapter "
                "cannot be merged into them. It runs the same unmerged. Or merge it inside "
                "`with placer.phase('unload'):`."
            )
        return merge(*args, **kwargs)

    # Saving.

    def _save_pretrained(
        self,
        root: nn.Module,
        save: Callable[..., Any],
        save_directory: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """A saver deletes a folder's old shards first, and torchao's goes by exact classes."""
        is_packed_by_library = getattr(root, "is_quantized", False)
        is_own_folder = any(source.is_in(save_directory) for source in self._sources)
        if is_packed_by_library or is_own_folder:
            self.released.bring_all(for_good=is_own_folder)
        self._on_host.wait_for_copies()
        with torch_private.as_stored():
            present = [tensor for tensor in self._waiting if on_host.is_on_host(tensor)]
            self._unmark(present)
        try:
            return save(save_directory, *args, **kwargs)
        finally:
            for tensor in present:
                self._on_host.mark(tensor)
            self.released.reset()


def _bring_weights(layer: nn.Module) -> None:
    for tensor in layer.parameters(recurse=False):
        if weight := released_weight(tensor):
            weight.bring(holds=True)


def _waiting_on_host(component: ComponentInventory) -> list[torch.Tensor]:
    """The tensors that are streamed, or that wait in RAM for a visit."""
    on_demand = OnDemand.among(component.hook_sets)
    if on_demand and on_demand.is_open and not on_demand.settings.is_here:
        return [ref.tensor for ref in component.parameters_and_buffers() if ref.tensor.is_cpu]
    streamed = kinds.streamed([component])
    refs = [ref for ref in component.refs if ref.owner is None and ref.kind != "gradient"]
    return [ref.tensor for ref in refs if id(ref.tensor) in streamed]
