"""The hooks around one streamed block, which must stay out of its graph if it is compiled."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from placement.runtime.libraries import torch_private, wrappers
from placement.runtime.modules.hooks import After, Before, HookSet, eagerly


class BlockHooks(HookSet):
    """Runs `before` and `after` around a block, and has `hook_layers` put hooks inside it.

    `block.compile()` compiles the block's hooks with it, and `fullgraph` then refuses ours. So this
    takes the place of the compiled call, and does their work outside it, with the hooks lifted.
    They are back between calls, since a compiled caller goes past a block's own compiled call.

    Only the block keeps it alive, through those hooks or that call.
    """

    def __init__(
        self,
        block: weakref.ref[nn.Module],
        before: Before,
        after: After,
        hook_layers: Callable[[HookSet, nn.Module], None],
    ) -> None:
        super().__init__()
        self._block = block
        self._before, self._after, self._hook_layers = before, after, hook_layers
        self._compiled: Callable[..., Any] | None = None
        self._is_whole = False
        """False from when the hooks start to come off until all are on again."""

    def refresh(self) -> None:
        """Put the hooks on, if they are not all on or the block has been compiled since."""
        block = self._block()
        if block is None:
            return
        call = torch_private.compiled_call(block)
        if self._is_whole and (call is None or call is self):
            return
        self._is_whole = False
        if call is not None and call is not self:
            self._compiled = call
            torch_private.set_compiled_call(block, self)
        self._lift()
        self.hook(block, self._before, self._after)
        if call is None and wrappers.wrapped(block) is None:
            self._hook_layers(self, block)
        self._is_whole = True

    def _lift(self) -> None:
        self._is_whole = False
        super().close()

    def close(self) -> None:
        self._lift()
        block = self._block()
        if block is not None and torch_private.compiled_call(block) is self:
            torch_private.set_compiled_call(block, self._compiled)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        assert self._compiled is not None
        output = None
        try:
            eagerly(self._enter)
            output = self._compiled(*args, **kwargs)
        finally:
            eagerly(self._leave, output)
        return output

    def _enter(self) -> None:
        self._lift()
        self._before(self._block())

    def _leave(self, output: Any) -> None:
        self.refresh()
        self._after(self._block(), output)
