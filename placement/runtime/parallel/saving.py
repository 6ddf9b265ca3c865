"""`save_pretrained` on several ranks, which writes one ordinary checkpoint.

Rank 0 runs the library's own saver. It finds each sharded weight absent, and has the other ranks
gather that one when it is about to be written. So it holds one file's weights at a time.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from placement.errors import StateError
from placement.runtime.away.absent import AbsentValue
from placement.runtime.libraries import torch_parallel
from placement.runtime.libraries.quantizers.bitsandbytes import unpack_4bit
from placement.runtime.loading.recipes import WeightSource
from placement.runtime.memory.spans import plain_mode
from placement.runtime.parallel.ranks import Ranks
from placement.runtime.prepare.quantize import is_ours

_DONE, _FAILED = -1, -2


def save_replica(
    ranks: Ranks,
    in_use: WeightSource | None,
    _: nn.Module,
    save: Callable[..., Any],
    save_directory: Any,
    *a: Any,
    **k: Any,
) -> None:
    """Ranks that wrote the same files at once could leave them damaged."""
    if in_use is not None and in_use.is_in(save_directory):
        raise StateError(
            f"the other ranks read {in_use.name!r} from {save_directory}. Save to another folder."
        )
    folder = str(Path(save_directory).resolve())
    ranks.write_once(folder, functools.partial(save, save_directory, *a, **k))


def save_sharded(
    ranks: Ranks, name: str, root: nn.Module, save: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    ranks.meet(f"save {name!r}")
    weights = [weight for weight in root.parameters() if torch_parallel.is_dtensor(weight)]
    if ranks.rank:
        return _serve(ranks, weights)
    with _served(ranks, weights, unpacks=is_ours(root)) as absent:

        def leave_absent(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
            named = root.named_parameters(prefix.removesuffix("."), remove_duplicate=False)
            state.update({key: absent[w] for key, w in named if key in state and w in absent})

        if (given := kwargs.get("state_dict")) is not None:
            kwargs["state_dict"] = copy.copy(given)
            leave_absent(root, kwargs["state_dict"], "", None)
        with root.register_state_dict_post_hook(leave_absent):
            return save(*args, **kwargs)


def save_average(
    ranks: Ranks, ema: Any, save: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """diffusers' EMA builds a whole model to save, so rank 0 needs the RAM for one."""
    ranks.meet("save an EMA")
    averages = ema.shadow_params
    shards = [average for average in averages if torch_parallel.is_dtensor(average)]
    if ranks.rank:
        return _serve(ranks, shards)
    with _served(ranks, shards, unpacks=False) as absent:
        ema.shadow_params = [absent.get(average, average) for average in averages]
        try:
            return save(*args, **kwargs)
        finally:
            ema.shadow_params = averages


def _serve(ranks: Ranks, shards: Sequence[torch.Tensor]) -> None:
    """On the other ranks: gather whichever rank 0 asks for, until it has finished."""
    while (index := _from_rank_0(ranks)) >= 0:
        _gathered(shards[index])
    if index == _FAILED:
        raise StateError("rank 0 has failed to save.")


@contextlib.contextmanager
def _served(
    ranks: Ranks, shards: Sequence[torch.Tensor], unpacks: bool
) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    """On rank 0: for each of the shards, a whole tensor that is gathered when it is used."""
    outcome = _FAILED
    try:
        values = [_Gathered(ranks, index, shard, unpacks) for index, shard in enumerate(shards)]
        aliases = [value.alias(value.like.dtype) for value in values]
        yield dict(zip(shards, aliases, strict=True))
        outcome = _DONE
    finally:
        _from_rank_0(ranks, outcome)


def _from_rank_0(ranks: Ranks, number: int = _DONE) -> int:
    message = torch.tensor([number], device="cpu")
    dist.broadcast(message, 0, group=ranks.group)
    return int(message)


def _gathered(weight: Any) -> torch.Tensor:
    with plain_mode():
        whole: torch.Tensor = weight.full_tensor()
    return whole


class _Gathered(AbsentValue):
    """One sharded weight's values on rank 0. With `unpacks`, 4-bit ones are saved as plain."""

    def __init__(self, ranks: Ranks, index: int, weight: torch.Tensor, unpacks: bool) -> None:
        self._ranks, self._index, self._weight = ranks, index, weight
        self._packing = getattr(weight, "quant_state", None) if unpacks else None
        like = self._packing or weight
        super().__init__(torch.empty(like.shape, dtype=like.dtype, device="meta"))
        self._values: torch.Tensor | None = None
        self._is_held = False

    @property
    def present(self) -> torch.Tensor | None:
        return self._values

    def bring(self, holds: bool) -> torch.Tensor:
        if self._values is None:
            _from_rank_0(self._ranks, self._index)
            values = _gathered(self._weight)
            if self._packing is not None:
                values = unpack_4bit(values.to(self._packing.absmax.device), self._packing)
            self._values = values.cpu()
        self._is_held |= holds
        return self._values

    def after_use(self) -> None:
        if not self._is_held:
            self._values = None
