"""Refusing `torch.save` of shards before it has emptied the file that it was to replace.

torch opens the file before it looks at the object, and has no hook ahead of that. So this is the
one function of torch that we wrap. It refuses only what would fail a moment later, and only in a
process that has shards. It stays after `close()`, as they do.
"""

from __future__ import annotations

import functools
import os
import pickle
from typing import Any

import torch

from placement.errors import StateError
from placement.runtime.libraries import wrappers
from placement.runtime.parallel.shard_tensor import ShardTensor, refuse_pickling


class _Rehearsal(pickle.Pickler):
    """Goes through an object as saving it would, and reads no tensor."""

    def persistent_id(self, found: Any) -> int | None:
        if isinstance(found, ShardTensor) or hasattr(type(found), wrappers.SHARDED_BY_US):
            refuse_pickling()
        return 0 if torch.is_tensor(found) or torch.is_storage(found) else None


def _refuse_shards_in(obj: object) -> None:
    try:
        with open(os.devnull, "wb") as nowhere:
            _Rehearsal(nowhere, pickle.HIGHEST_PROTOCOL).dump(obj)
    except StateError:
        raise
    except Exception:  # The real save says so, unless its own pickler can do better.
        return


@functools.cache
def guard_torch_save() -> None:
    save = torch.save

    @functools.wraps(save)
    def guarded(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, str | os.PathLike):
            _refuse_shards_in(obj)
        save(obj, f, *args, **kwargs)

    guarded.__module__ = "torch"  # Where pickle looks for it, to save from another process.
    torch.save = guarded
