"""Noticing the step of any optimizer, so that one that was never attached is not missed."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from placement.runtime.modules.hooks import never_compiled

_watches: weakref.WeakKeyDictionary[StepWatch, None] = weakref.WeakKeyDictionary()
"""Those that are open. They share one of torch's global hooks, which is in `_hooks` meanwhile."""
_hooks: list[RemovableHandle] = []
_numbers = itertools.count()


class StepWatch:
    """Calls `notice` ahead of an optimizer's first step, and of its first since `renew`.

    It calls `tidy` ahead of every step, as a training loop may make no transition for hours.

    The hook comes off when the last watch is closed. The collector must not take it off, as that
    could happen while torch runs it.
    """

    def __init__(
        self,
        notice: Callable[[torch.optim.Optimizer], None],
        tidy: Callable[[torch.optim.Optimizer], None],
    ) -> None:
        self._notice, self.tidy = notice, tidy
        self.number = next(_numbers)
        self._noticed = weakref.WeakSet[torch.optim.Optimizer]()

    def renew(self) -> None:
        """Watch, with every optimizer as new. The latest to call this is asked first."""
        self._noticed.clear()
        _watches.pop(self, None)
        _watches[self] = None
        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(_before_step))

    def notice_once(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._noticed:
            self._notice(optimizer)
            self._noticed.add(optimizer)

    def close(self) -> None:
        _watches.pop(self, None)
        if _hooks and not _watches:
            _hooks.pop().remove()


@never_compiled
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # Ranks meet in `tidy`. They build their Placers in one order, but may renew them in another.
    for watch in sorted(_watches, key=lambda each: each.number, reverse=True):
        watch.tidy(optimizer)
    for watch in reversed(list(_watches)):
        watch.notice_once(optimizer)
