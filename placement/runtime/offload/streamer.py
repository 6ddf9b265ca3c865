"""Streaming a component's blocks through two buffers on the device, with hooks alone.

A block's streamed weights live on the host. Just before the block runs, in forward or in backward,
they are uploaded and its Parameters are bound to the buffer. Meanwhile the next block goes up.

Every upload goes to a fresh allocation, and what autograd saves of a weight is a note of where to
find it again. So a stale view can waste memory, but can never read another block's weights.
The waits are explained in [Note: streams and events], in `memory/transfers.py`. What else is done
for weights that learn is in `gradients.py`. A streamed weight that is released comes from its
checkpoint, by `loading/read_ahead.py`. What stays between steps is in `kept_blocks.py`.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import nn

from placement.errors import StateError
from placement.log import logger
from placement.plan.state import State
from placement.plan.streaming import BUFFERS
from placement.runtime.libraries import torch_private, wrappers
from placement.runtime.libraries.quantizers.packed import PackedWeight
from placement.runtime.libraries.quantizers.registry import has_payload_in_buffers, quantizer_of
from placement.runtime.libraries.torch_private import as_stored, in_backward
from placement.runtime.loading.read_ahead import ReadAhead
from placement.runtime.loading.released import released_tensors
from placement.runtime.memory import devices
from placement.runtime.memory.devices import Location
from placement.runtime.memory.host import HostMemory, aligned
from placement.runtime.memory.spans import Layout, has_bytes, plain_mode, rebind, relabel
from placement.runtime.memory.transfers import SideStream, synchronize
from placement.runtime.modules.hooks import HookSet, output_nodes
from placement.runtime.modules.inventory import ComponentInventory, Inventory, scan
from placement.runtime.offload import cast_copies
from placement.runtime.offload.base import OffloadHooks, OffloadSettings, Selection
from placement.runtime.offload.block_hooks import BlockHooks
from placement.runtime.offload.gradients import StreamedLearners
from placement.runtime.offload.kept_blocks import KeptBlocks
from placement.runtime.offload.order import BlockOrder
from placement.runtime.offload.saved_tensors import SavedTensors, Thunk, unless_modified
from placement.runtime.offload.selection import select_on_disk, select_streamed
from placement.runtime.offload.streamed_block import Aliases, AnchoredView, StreamedBlock
from placement.runtime.stepping.stepper import Stepper


@attrs.frozen(kw_only=True)
class StreamSettings(OffloadSettings):
    home: torch.device
    blocks: int
    disk_blocks: int
    with_learners: bool


class Pass(enum.Enum):
    """Where a streamer is in its model's passes."""

    # No pass is running. A block that is called by itself comes and goes within that call.
    IDLE = enum.auto()
    # The model's forward is running, and the order of its blocks is being learnt.
    FORWARD = enum.auto()
    # The forward is over. Its last blocks stay on the device, since backward starts with them.
    AWAITING_BACKWARD = enum.auto()
    # A backward has reached a block, and autograd will call `_end_backward` when it is over.
    BACKWARD = enum.auto()
    # The hooks are off. A backward that still needs a block is refused.
    CLOSED = enum.auto()


class Streamer(OffloadHooks[StreamSettings]):
    """The hooks that stream one component.

    At most `BUFFERS` blocks are on the device, beside one that has been stepped and is on its way
    home. At most one is bound. When `IDLE` or `CLOSED`, outside a block's own call, none is: every
    streamed weight and its gradient are then on the host, and no copy is under way. The buffers are
    then free, unless they are `kept`.
    """

    def __init__(
        self,
        component: ComponentInventory,
        settings: StreamSettings,
        selection: Selection,
        host: HostMemory,
    ) -> None:
        super().__init__(component, settings, selection, host)
        aliases = Aliases()
        released = released_tensors([component])
        self.blocks = [
            StreamedBlock(component.module_name(module), module, tensors, host, aliases, released)
            for module, tensors in selection
        ]
        records = [record for block in self.blocks for record in block.records]
        self._disk = ReadAhead(records, settings.home, host)
        self.release_what_was_read: Callable[[], None] = lambda: None
        """Sends back to disk what a script has read, as for a save. `AwayMarks` sets this."""
        self.state = Pass.IDLE
        self._uploads = SideStream[StreamedBlock](settings.home)
        self.kept = KeptBlocks(self.blocks, self._uploads, host)
        self.steppers = weakref.WeakSet(Stepper.all_among(component.hook_sets))
        """Those of the component's optimizers. The engine adds any that come later."""
        self._learners = StreamedLearners(
            settings.home,
            host,
            self.steppers,
            self._pre_backward,
            self._reset_failed_backward,
            component.is_parallel,
        )
        self._order = BlockOrder[StreamedBlock]()
        self._bound: StreamedBlock | None = None
        self._saved = SavedTensors()
        self._casts = cast_copies.CastWatcher()
        self._first_node = 0
        """The number of the first autograd node that the running block can have made."""
        self._block_hooks = weakref.WeakSet[BlockHooks]()
        self._contents = {block: _contents(block.module()) for block in self.blocks}

    @classmethod
    def settings_for(
        cls, component: ComponentInventory, state: State, place: Location | None
    ) -> StreamSettings | None:
        if not state.stream_blocks or component.is_sharded:
            return None
        if place is None and (streamer := cls.among(component.hook_sets)):
            place = streamer.settings.home
        elif place is None:
            found = [ref.tensor.device for ref in component.parameters]
            place = devices.most_demanding([devices.CPU, *found], component.name)
        if not devices.is_accelerator(place):
            return None
        return StreamSettings(
            home=place,
            blocks=state.stream_blocks,
            disk_blocks=state.disk_blocks or 0,
            with_learners=bool(state.stream_trainable),
        )

    @classmethod
    def select(
        cls,
        inventory: Inventory,
        component: ComponentInventory,
        settings: StreamSettings,
        learns: Mapping[int, bool],
    ) -> Selection:
        return select_streamed(
            inventory, component, settings.blocks, learns, settings.with_learners
        )

    @classmethod
    def select_on_disk(
        cls,
        inventory: Inventory,
        component: ComponentInventory,
        settings: StreamSettings,
        selection: Selection,
        learns: Mapping[int, bool],
    ) -> frozenset[int]:
        chosen = select_on_disk(component, selection, settings.disk_blocks, learns)
        running = cls.among(component.hook_sets)
        if not (chosen and running and running.serves(settings, selection)):
            return chosen
        # What is in RAM now was found to differ from the checkpoint, and is not examined again.
        gone = [ref for ref in component.refs if id(ref.tensor) in inventory.released]
        return chosen & {id(tensor) for ref in gone for tensor in (ref.tensor, ref.weight)}

    def _put_hooks_on(self, component: ComponentInventory) -> None:
        streamed = [tensor for block in self.blocks for tensor in block.tensors]
        for root in component.roots:
            self.hook(root, self._pre_model_forward, self._post_model_forward)
            self.hook_saving_and_loading(root, self._reset_failed_backward, self.wait_for_copies)
            self.hide_from_ddp(root, streamed)
        for block in self.blocks:
            steps = (self._pre_forward, self._post_forward, self._hook_layers)
            bound = [functools.partial(step, block) for step in steps]
            hooks = BlockHooks(block.module, *bound)
            self._block_hooks.add(hooks)
            hooks.refresh()
        logger.debug("%r streams %s", component.name, [block.name for block in self.blocks])

    def _hook_layers(self, block: StreamedBlock, hooks: HookSet, module: nn.Module) -> None:
        streamed = set(map(id, block.tensors))
        for layer in module.modules():
            quantizer = quantizer_of(torch_private.own_weight(layer))
            bypasses = quantizer is not None and quantizer.bypasses_saved_tensor_hooks
            if bypasses or has_payload_in_buffers(layer):
                hooks.hook(layer, None, functools.partial(self._post_quantized_forward, block))
            elif cast_copies.may_cast(layer) and id(layer.weight) in streamed:
                self._casts.watch(hooks, layer)

    def reset(self, keeps_blocks: bool = False) -> None:
        self._saved.close()
        self._casts.forget()
        # A block that is bound now has been out in the open since an error, for anyone to write.
        self._unbind(trusts_marks=False)
        self._end_pass(keeps_blocks)
        self._learners.post_model_forward(None)
        for hooks in list(self._block_hooks) if self.state is not Pass.CLOSED else ():
            hooks.refresh()

    def close(self) -> None:
        self.state = Pass.CLOSED
        for hooks in list(self._block_hooks):
            hooks.close()
            self._block_hooks.discard(hooks)
        self.reset()
        self._learners.close()
        self._disk.close()
        for block in self.blocks:
            block.let_go()
        super().close()

    def wait_for_copies(self, *_: object) -> None:
        """Let the host read and write the streamed weights, whatever pass is under way."""
        self.kept.drop()
        self._reset_failed_backward()
        if self.state is Pass.AWAITING_BACKWARD:
            self._end_pass()
        elif self.state in (Pass.FORWARD, Pass.BACKWARD):
            synchronize(self.settings.home)
            for block in self._uploads:
                if block is not self._bound:  # It would miss a write.
                    self._uploads.free(block)

    def cast_if_bound(self, weight: torch.Tensor, dtype: torch.dtype) -> bool:
        if self._bound is None or not self._bound.has(weight):
            return False
        with plain_mode():
            self._bound.cast(weight, dtype)
        return True

    def device_bytes(self, device: torch.device) -> int:
        in_flight = self._uploads.nbytes + self._learners.nbytes
        return in_flight if device == self.settings.home else 0

    def serves(self, settings: StreamSettings, selection: Selection) -> bool:
        if self.state is Pass.CLOSED or not super().serves(settings, selection):
            return False
        pairs = zip(self.blocks, selection, strict=True)
        return all(block.knows_the_adapters_of(module) for block, (module, _) in pairs)

    # The passes. Checkpointing runs forwards again inside backward, so those hooks ask autograd.

    def _pre_model_forward(self, root: nn.Module) -> None:
        # An earlier pre-hook of this same call may have replaced these hooks.
        if in_backward() or self.state is Pass.CLOSED:
            return
        self.reset(keeps_blocks=self.kept.are_waiting)
        if self.settings.disk_blocks:
            self.release_what_was_read()
        self._place_new_layers()
        self._order.begin_forward()
        self._learners.pre_model_forward()
        self.state = Pass.FORWARD

    def _place_new_layers(self) -> None:
        """An adapter or a fused layer is put beside a weight, which was found on the host."""
        for block, before in self._contents.items():
            module = block.module()
            if module is None or (now := _contents(module)) == before:
                continue
            with plain_mode():
                for ref in scan(block.name, [module]).refs:
                    is_new = not block.has(ref.tensor) and not block.has(ref.owner)
                    if is_new and ref.tensor.is_cpu and has_bytes(ref.tensor):
                        rebind(ref.tensor, ref.tensor.data.to(self.settings.home))
                    elif is_new and ref.tensor.is_cpu:
                        relabel(ref.tensor, self.settings.home)
            block.note_adapters(module)
            self._contents[block] = now

    def _post_model_forward(self, root: nn.Module, output: Any) -> None:
        if in_backward():
            return
        self._order.end_forward()
        self._learners.post_model_forward(output)
        has_failed = output is None
        if has_failed or not torch.is_grad_enabled():
            self._end_pass()
        else:
            self.state = Pass.AWAITING_BACKWARD

    def _pre_forward(self, block: StreamedBlock, module: nn.Module) -> None:
        if self.settings.with_learners:
            with as_stored():
                self._learners.pre_forward(block)
        if in_backward():
            self._pre_backward(block)
        elif self.state is Pass.FORWARD and self._bound is None:
            self._order.record(block)
            self._bind(block, ahead=self._order.next_in_forward(block))
        else:
            self._unbind(trusts_marks=False)
            self._end_pass()
            self._bind(block, ahead=None)
        self._first_node = torch_private.next_node_number()
        if torch.is_grad_enabled() and torch_private.allows_saved_tensor_hooks():
            self._saved.open(functools.partial(self._save_weight, block))

    def _post_forward(self, block: StreamedBlock, module: nn.Module, output: Any) -> None:
        self._saved.close()
        self._casts.forget()
        self._learners.post_forward(block, output)
        for node in output_nodes(output):
            # An input that is passed through has an older node, which belongs to another block.
            if torch_private.node_number(node) >= self._first_node:
                node.register_prehook(lambda _: self._pre_backward(block))
        if in_backward():  # It was recomputed, and its own backward comes next.
            return
        if self.state is Pass.FORWARD:
            self._unbind()
        else:
            self._end_pass()

    def _post_quantized_forward(self, block: StreamedBlock, layer: nn.Module, output: Any) -> None:
        """Such a layer's backward may read its weight without autograd having saved it."""
        node = getattr(output, "grad_fn", None)
        quantizer = quantizer_of(torch_private.own_weight(layer))
        if node is not None and quantizer is not None:
            node = quantizer.backward_node(layer, output)
        if node is not None:
            node.register_prehook(lambda _: self._pre_backward(block))

    def _pre_backward(self, block: StreamedBlock) -> None:
        if self._bound is block:
            return
        if self.state is Pass.CLOSED:
            raise StateError(
                "streaming ended between this forward and its backward. Call backward before "
                "a phase that parks the component or changes its stream_blocks."
            )
        if in_backward() and self.state is not Pass.BACKWARD:
            self.state = Pass.BACKWARD
            torch_private.call_after_backward(self._end_backward)
        ahead = self._order.next_in_backward(block)
        with self._leaving_on_error(), as_stored():
            self._post_backward()
            self._bind(block, ahead)
            if in_backward():
                self._learners.pre_backward(block, ahead)

    def _post_backward(self) -> None:
        if self._bound is not None and self.settings.with_learners:
            self._bound.watch(False)
            self._learners.post_backward(self._bound)

    def _end_backward(self) -> None:
        with self._leaving_on_error():
            self._post_backward()
        self._end_pass(keeps_blocks=self.state is Pass.BACKWARD)
        self._learners.note_backward_ended_well()

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """What has been stepped is then whole on the host, for the trainer to read or save."""
        try:
            yield
        except BaseException as error:
            self._learners.note_progress(error)
            self._unbind(trusts_marks=False)
            self._end_pass()
            raise

    def _reset_failed_backward(self, *_: object) -> None:
        if self.state is Pass.BACKWARD and not in_backward():
            self.reset()

    def _end_pass(self, keeps_blocks: bool = False) -> None:
        self._disk.stop()
        self._unbind()
        # The caller may read or write the host's weights next, so no copy may be under way.
        self._learners.end_pass()
        self._uploads.synchronize()
        if keeps_blocks:
            self.kept.keep()
        else:
            self.kept.drop()
            self._uploads.free_all()
        for block in self.blocks:
            # Memory that a script had read back can be released only once nothing views it.
            if not all(record.gone for record in block.records):
                block.let_go()
        if self.state is not Pass.CLOSED:
            self.state = Pass.IDLE

    # What autograd saves. A weight is not kept: backward fetches its block again.

    def _save_weight(self, block: StreamedBlock, tensor: torch.Tensor) -> Thunk | None:
        """How to get `tensor` again in backward, if it is one of the block's weights."""
        if not block.learns and tensor.requires_grad:  # As most activations do.
            return None
        if block.wrappers and (id(tensor) in block.wrappers or block.has(_payload_of(tensor))):
            return functools.partial(self._fetch_wrapper, block, tensor)
        if block.shares_buffer_with(tensor):
            view = block.anchor(tensor)
            weight, fetch = view.tensor, functools.partial(self._fetch_view, block, view)
        elif (source := self._casts.source_of(tensor)) is not None and block.has(source):
            weight = source
            fetch = functools.partial(self._fetch_cast, block, weight, Layout.of(tensor))
        else:
            return None
        return unless_modified(weight, fetch) if weight.requires_grad else fetch

    def _fetch_wrapper(self, block: StreamedBlock, wrapper: torch.Tensor) -> torch.Tensor:
        self._pre_backward(block)
        return wrapper

    def _fetch_view(self, block: StreamedBlock, view: AnchoredView) -> torch.Tensor:
        self._pre_backward(block)
        return block.view(view, self._uploads.memory(block))

    def _fetch_cast(self, block: StreamedBlock, weight: torch.Tensor, cast: Layout) -> torch.Tensor:
        self._pre_backward(block)
        return cast.over(weight.data.to(cast.dtype, copy=True))

    # The buffers.

    def _bind(self, block: StreamedBlock, ahead: StreamedBlock | None) -> None:
        """Put a block's weights on the device, and start to upload the one that comes next."""
        self._unbind()
        self.kept.drop_stale()
        wanted = [block] if ahead is None or ahead is block else [block, ahead]
        missing = [other for other in wanted if other not in self._uploads]
        for other in self._uploads:
            if other not in wanted and len(self._uploads) + len(missing) > BUFFERS:
                self._uploads.free(other)
        # A wrapper cannot be given an inference tensor.
        with torch_private.plain_tensors():
            for other in missing:
                self._upload(other)
            self._read_ahead(wanted[-1])
            self._uploads.wait(block)
            self._bound = block
            block.bind(self._uploads.memory(block), is_watched=not _is_compiled(block.module()))

    def _upload(self, block: StreamedBlock) -> None:
        block.refresh()
        self._learners.pre_upload(block)
        self.kept.note_upload(block, block in self._order.first)
        if not block.on_disk.nbytes:
            self._uploads.upload(block, self._buffer_size(), block.pieces())
            return
        read = self._disk.take(block.on_disk)
        self._read_ahead(block)
        self._uploads.upload(block, self._buffer_size(), block.pieces(read))
        self._disk.note_upload(self._uploads.stream)

    def _read_ahead(self, last: StreamedBlock) -> None:
        """Start to read the first block after this one that has to come from the disk."""
        if not self.settings.disk_blocks:
            return
        block = self._following(last)
        for _ in self.blocks:  # The order may be a circle.
            if block is None or block is last:
                return
            if block.records and block not in self._uploads:
                block.refresh()
                if block.on_disk.nbytes:
                    self._disk.start(block.on_disk)
                    return
            block = self._following(block)

    def _following(self, block: StreamedBlock) -> StreamedBlock | None:
        if self.state is Pass.FORWARD:
            return self._order.expected_in_forward(block, self.blocks)
        return self._order.next_in_backward(block) if self.state is Pass.BACKWARD else None

    def _buffer_size(self) -> int:
        """Equal sizes let the allocator hand the same two pieces of memory back and forth."""
        return aligned(max([each.nbytes for each in self.blocks]))

    def _unbind(self, trusts_marks: bool = True) -> None:
        if (block := self._bound) is None:
            return
        with torch_private.plain_tensors():
            was_stepped = self._learners.leave(block)
            was_written = block.unbind(trusts_marks)
        if (was_stepped or was_written) and block in self._uploads:
            self._uploads.free(block)
        self._bound = None
        if was_written:
            with torch_private.plain_tensors():
                block.keep_writes_to_released()


def _contents(block: nn.Module | None) -> list[int]:
    """The ids of a block's parameters, by which a change to it shows."""
    found: list[int] = []
    layers = [block]
    for layer in layers:
        if layer is not None:
            layers += torch_private.own_children(layer).values()
            found += map(id, torch_private.own_parameters(layer).values())
    return found


def _payload_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A view of a packed weight has that weight's own."""
    return tensor.qdata if isinstance(tensor, PackedWeight) else None


def _is_compiled(block: nn.Module | None) -> bool:
    if block is None:
        return True
    return torch_private.compiled_call(block) is not None or wrappers.wrapped(block) is not None
