"""Streaming blocks through two slots of device memory, with hooks alone.

Every upload goes to a fresh allocation, and what autograd saves of a weight is a note of where to
find it again. So a stale view can waste memory, but can never read another block's weights.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from placement.errors import StateError
from placement.policy.streaming import SLOTS
from placement.runtime.libraries import torch_private
from placement.runtime.libraries.quantizers.base import Quantizer
from placement.runtime.libraries.quantizers.registry import quantizer_of
from placement.runtime.libraries.torch_private import in_backward, tree_leaves
from placement.runtime.memory.host import ALIGNMENT, HostMemory, padded
from placement.runtime.memory.spans import Layout, has_bytes
from placement.runtime.modules.hooks import HookSet
from placement.runtime.modules.inventory import ComponentInventory
from placement.runtime.offload import cast_copies
from placement.runtime.offload.saved_tensors import SavedTensors, Thunk
from placement.runtime.offload.streamed_block import StreamedBlock

Selection = Sequence[tuple[nn.Module, list[torch.Tensor]]]

_DDP_IGNORED = torch_private.DDP_IGNORED


class StreamSettings(NamedTuple):
    blocks: int
    device: torch.device


class DeviceBuffer(NamedTuple):
    buffer: torch.Tensor
    ready: torch.Event


class Streamer(HookSet):
    def __init__(self, stream: StreamSettings, selection: Selection, host: HostMemory) -> None:
        super().__init__()
        self.stream = stream
        self.blocks = [StreamedBlock(module, tensors, host) for module, tensors in selection]
        self._side = torch.Stream(stream.device)
        self._slots: dict[StreamedBlock, DeviceBuffer] = {}
        self._bound: StreamedBlock | None = None
        self._saved = SavedTensors()
        self._casts = cast_copies.CastWatcher()
        # Blocks do not run in the order of their definition, so the order is learnt by watching.
        self._trail: list[StreamedBlock] = []
        self._next: dict[StreamedBlock, StreamedBlock] = {}
        self._previous: dict[StreamedBlock, StreamedBlock] = {}
        self._in_forward = self._awaits_end = self._closed = False
        self._entered_at = 0
        self._hidden: list[tuple[nn.Module, Any]] = []

    def open(self, component: ComponentInventory) -> None:
        component.hook_sets.add(self)
        for root in component.roots:
            self.hook(root, self._begin_forward, self._end_forward)
            self._hide_from_ddp(root)
        for block in self.blocks:
            enter, leave = (functools.partial(hook, block) for hook in (self._enter, self._leave))
            self.hook(block.module, enter, leave)
            for layer in block.module.modules():
                quantizer = quantizer_of(torch_private.own_parameters(layer).get("weight"))
                if quantizer and quantizer.bypasses_saved_tensor_hooks:
                    self.hook(
                        layer, lambda: None, functools.partial(self._watch, block, quantizer, layer)
                    )
                elif cast_copies.may_cast(layer):
                    self._handles += self._casts.watch(layer)

    @property
    def device_bytes(self) -> int:
        return sum(len(slot.buffer) for slot in self._slots.values())

    def serves(self, stream: StreamSettings, selection: Selection) -> bool:
        def identity(pairs: Selection) -> list[tuple[int, set[int]]]:
            return [(id(module), set(map(id, tensors))) for module, tensors in pairs]

        own = [(block.module, block.tensors) for block in self.blocks]
        return stream == self.stream and not self._closed and identity(own) == identity(selection)

    def rest(self) -> None:
        """Leave the device, also after a pass that an error cut short."""
        self._saved.close()
        if self._bound is not None:
            # It has been out in the open since that error, and may have been written to.
            self._bound.write_back()
        self._end_pass()

    def close(self) -> None:
        self._closed = True
        self.rest()
        for root, names in self._hidden:
            vars(root).pop(_DDP_IGNORED, None)
            vars(root).update({} if names is None else {_DDP_IGNORED: names})
        super().close()

    def _hide_from_ddp(self, root: nn.Module) -> None:
        """DDP refuses a module with parameters on two devices, unless told to ignore some."""
        streamed = {id(tensor) for block in self.blocks for tensor in block.tensors}
        names = [name for name, p in root.named_parameters() if id(p) in streamed]
        self._hidden.append((root, vars(root).get(_DDP_IGNORED)))
        vars(root)[_DDP_IGNORED] = [*getattr(root, _DDP_IGNORED, ()), *names]

    def _begin_forward(self) -> None:
        if not in_backward():
            if self._bound is not None:
                self.rest()
            self._end_pass()
            self._in_forward, self._trail = True, []

    def _end_forward(self, output: Any) -> None:
        if in_backward():
            return
        self._in_forward = False
        self._next.update(itertools.pairwise(self._trail))
        self._previous = dict(itertools.pairwise(self._trail[::-1]))
        # Backward starts with the blocks that ran last, so they stay.
        if output is None or not torch.is_grad_enabled():
            self._end_pass()

    def _end_pass(self) -> None:
        self._unbind()
        self._in_forward = self._awaits_end = False
        for block, slot in list(self._slots.items()):
            # The caller may write to the host's weights next, so no upload may be under way.
            slot.ready.synchronize()
            self._free(block)

    def _enter(self, block: StreamedBlock) -> None:
        if in_backward():
            self._fetch_for_backward(block)
        elif self._in_forward:
            self._trail.append(block)
            self._fetch(block, self._next.get(block))
        else:
            self._end_pass()
            self._fetch(block, None)
        self._entered_at = torch_private.next_node_number()
        if torch.is_grad_enabled():
            self._saved.open(functools.partial(self._claim, block))

    def _leave(self, block: StreamedBlock, output: Any) -> None:
        self._saved.close()
        self._casts.forget()
        error = sys.exception() if output is None else None
        if error and any(parameter.is_cpu for parameter in block.module.parameters()):
            error.add_note(
                "This streamed block has parameters on the host that it did not have when "
                "streaming began, such as a new adapter's. Apply the phase again to place them."
            )
        for tensor in tree_leaves(output):
            node = getattr(tensor, "grad_fn", None)
            if node is not None and torch_private.node_number(node) >= self._entered_at:
                node.register_prehook(lambda _: self._fetch_for_backward(block))
        if not in_backward():
            self._unbind()
            if not self._in_forward:
                self._end_pass()

    def _watch(
        self, block: StreamedBlock, quantizer: Quantizer, layer: nn.Module, output: Any
    ) -> None:
        if output is not None and (node := quantizer.backward_node(layer, output)) is not None:
            node.register_prehook(lambda _: self._fetch_for_backward(block))

    def _claim(self, block: StreamedBlock, tensor: torch.Tensor) -> Thunk | None:
        if id(tensor) in block.wrappers:
            return functools.partial(self._saved_weight, block, tensor)
        slot = self._slots.get(block)
        if slot and has_bytes(tensor) and tensor.untyped_storage() is slot.buffer.untyped_storage():
            return functools.partial(self._saved_weight, block, Layout.of(tensor))
        weight = self._casts.source_of(tensor)
        if weight is not None and (source := block.locate(weight)):
            layout = Layout.of(tensor)
            return lambda: layout.over(self._saved_weight(block, source).to(layout.dtype))
        return None

    def _saved_weight(self, block: StreamedBlock, saved: torch.Tensor | Layout) -> torch.Tensor:
        self._fetch_for_backward(block)
        return saved.over(self._slots[block].buffer) if isinstance(saved, Layout) else saved

    def _fetch_for_backward(self, block: StreamedBlock) -> None:
        if self._bound is block:
            return
        if self._closed:
            raise StateError(
                "streaming ended between this forward and its backward. Call backward before "
                "a phase that parks the component or changes its stream_blocks."
            )
        if in_backward() and not self._awaits_end:
            self._awaits_end = True
            torch_private.call_after_backward(self._end_pass)
        self._fetch(block, self._previous.get(block))

    def _fetch(self, block: StreamedBlock, ahead: StreamedBlock | None) -> None:
        self._unbind()
        wanted = [block] if ahead in (None, block) else [block, ahead]
        missing = [other for other in wanted if other and other not in self._slots]
        spare = [other for other in self._slots if other not in wanted]
        for other in spare[: max(0, len(self._slots) + len(missing) - SLOTS)]:
            self._free(other)
        for other in missing:
            self._upload(other)
        self._wait_for(self._slots[block])
        self._bound = block
        block.bind(self._slots[block].buffer)

    def _upload(self, block: StreamedBlock) -> None:
        block.refresh()
        # Equal sizes let the allocator hand the same two pieces of memory back and forth.
        size = padded(max(other.nbytes for other in self.blocks), ALIGNMENT << 4)
        with torch.inference_mode(False):
            buffer = torch.empty(size, dtype=torch.uint8, device=self.stream.device)
        # The memory belongs to the compute stream, whose queued kernels may still be using it.
        self._side.wait_stream(torch.accelerator.current_stream(self.stream.device))
        with self._side:
            block.upload(buffer)
            self._slots[block] = DeviceBuffer(buffer, self._side.record_event())

    def _wait_for(self, slot: DeviceBuffer) -> None:
        torch.accelerator.current_stream(self.stream.device).wait_event(slot.ready)

    def _free(self, block: StreamedBlock) -> None:
        # An upload that was never used must still land before its memory is given to a kernel.
        self._wait_for(self._slots[block])
        del self._slots[block]

    def _unbind(self) -> None:
        if self._bound is not None:
            self._bound.unbind()
            self._bound = None
