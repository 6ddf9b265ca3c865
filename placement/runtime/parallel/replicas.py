"""Averaging the gradients of the weights that every rank holds whole, with no wrapper.

DDP averages those that stay on the card, while backward runs. It cannot see a weight that changes
device, and expects exactly one gradient for each of its own. So it is built only for what a
backward is about to reach, and sits out any backward that differs. What it leaves is averaged as
backward ends, in one order on every rank.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from placement.errors import StateError
from placement.plan.parallel import BUCKET_BYTES
from placement.runtime.libraries import torch_private
from placement.runtime.memory.spans import plain_mode
from placement.runtime.modules.hooks import WeakCallback, gradient_hook_owners
from placement.runtime.parallel.gradient_hooks import DeferredHooks
from placement.runtime.parallel.ranks import Meet, Ranks

_NO_DDP = "DDP cannot have the gradients to itself"
_USED_EARLY = (
    "a hook uses a gradient before the ranks have averaged it, so the replicas would drift apart. "
    "Use register_post_accumulate_grad_hook, which waits for the average, on a weight that "
    "requires grad when you call placer.attach(optimizer)."
)


class _Learners(nn.Module):
    """What DDP wraps in the place of the models, since one backward may go through several."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        # DDP warns if it never finds an unused weight. Without looking for them, it lays out
        # its buckets a second time, and may then hold the gradients twice.
        self.unused = nn.Parameter(weights[0].new_zeros(1))
        self.weights = nn.ParameterList(weights)

    def forward(self) -> list[torch.Tensor]:
        """DDP finds the weights behind these, and clones them, so they are empty."""
        return [weight[None][:0] for weight in self.weights]


class _Overlap:
    """DDP over some weights. It lasts until a transition, or until one of them is moved or cast."""

    def __init__(self, weights: Sequence[torch.Tensor], group: Any) -> None:
        self.weights = weights
        self._nodes = [_accumulator(weight) for weight in weights]
        self._buckets: dict[torch.UntypedStorage, int] = {}
        """How many tensors of DDP's own lie in each."""
        self._fresh: list[torch.Tensor] = []
        """The weights that had no gradient when this backward began."""
        self._ddp = nn.parallel.DistributedDataParallel(
            _Learners(weights),
            init_sync=False,
            process_group=group,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        if dist.get_backend(group) == "fake":  # Its collectives give DDP no result.
            from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

            self._ddp.register_comm_hook(None, noop_hook)

    @property
    def is_intact(self) -> bool:
        pairs = zip(self.weights, self._nodes, strict=True)
        return all(weight.requires_grad and _accumulator(weight) is node for weight, node in pairs)

    @property
    def has_gradients_to_itself(self) -> bool:
        """DDP would write over one that the script has kept, and replace one that it has set."""
        own = self._gradients_by_storage()
        if not own.keys() <= self._buckets.keys():
            return False
        users = torch_private.storage_users
        return all(users(each) <= ddps + own[each] for each, ddps in self._buckets.items())

    @property
    def is_reached(self) -> bool:
        """Whether the running backward will give each of them a gradient."""
        return all(map(torch_private.will_run, self._nodes))

    def arm(self) -> None:
        self._fresh = [weight for weight in self.weights if weight.grad is None]
        with torch.enable_grad():
            self._ddp()

    def hand_out_gradients(self) -> None:
        """As aliases, since `grad.data = x` would take DDP's own view off its bucket."""
        for weight in self._fresh:
            if weight.grad is not None:
                weight.grad = weight.grad.detach()
        for bucket, count in self._gradients_by_storage().items():
            self._buckets.setdefault(bucket, torch_private.storage_users(bucket) - count)

    def _gradients_by_storage(self) -> Counter[torch.UntypedStorage]:
        return Counter(w.grad.untyped_storage() for w in self.weights if w.grad is not None)


class _Backward:
    """One backward, from its first gradient. Only autograd holds it, so a failed one is dropped."""

    def __init__(self, finish: Callable[[_Backward], None]) -> None:
        self.arrivals: Counter[torch.Tensor] = Counter()
        self.by_ddp: set[int] = set()
        self.has_lost_a_gradient = False
        """To a hook that we cannot make wait, and that has stepped with it."""
        self._finish, self._has_ended = finish, False

    def has_reached(self, weight: torch.Tensor) -> bool:
        return weight in self.arrivals

    def leaves_unaveraged(self, weight: torch.Tensor) -> bool:
        """A reentrant checkpoint may send more of a gradient once DDP has finished with it."""
        return id(weight) not in self.by_ddp or self.arrivals[weight] != 1

    def await_end(self, *_: object, rounds: int = 3) -> None:
        """Streamers send gradients home in the first round of callbacks, and add in the second."""
        if rounds == 2:  # The first of those, before DDP has put back what is missing.
            with plain_mode():
                self.has_lost_a_gradient |= any(weight.grad is None for weight in self.arrivals)
        if rounds:
            torch_private.call_after_backward(lambda: self.await_end(rounds=rounds - 1))
        elif outer_nodes := torch_private.nodes_after_nested_backward():
            for node in outer_nodes:
                node.register_prehook(self.await_end)
        elif not self._has_ended:
            self._has_ended = True
            self._finish(self)


class Replicas:
    """Hooks on the weights that are whole on every rank, and that keep them alike.

    `find_weights` gives them all, frozen or not, in an order that the ranks have in common. Without
    `overlaps`, there is no DDP: its collectives could fall between FSDP2's in another order on each
    rank.
    """

    def __init__(
        self,
        ranks: Ranks,
        device: torch.device,
        meet: Meet,
        find_weights: Callable[[], list[torch.Tensor]],
        overlaps: bool,
    ) -> None:
        self._ranks, self._device, self._meet = ranks, device, meet
        self._find_weights, self._overlaps = find_weights, overlaps
        self._hooks: dict[torch.Tensor, list[RemovableHandle]] = {}
        self._scripts_hooks = DeferredHooks(ranks, device, meet)
        self._travelling: Collection[int] = ()
        self._alike: dict[int, weakref.ref[torch.Tensor]] = {}
        """By id, those that have been given rank 0's values."""
        self._overlap: _Overlap | None = None
        self._has_given_up_ddp = False
        """For good, once any rank's script keeps gradients, or another Placer averages some too."""
        self._backward: Callable[[], _Backward | None] | None = None
        """A weak reference, from a backward's first gradient until it has ended well."""

    def arrange(self, travelling: Collection[int], outside: Sequence[torch.Tensor]) -> None:
        """Follow what learns now. `travelling` has the ids of the weights that come and go.

        Those `outside` any component may be frozen for a moment, as a discriminator is, and we see
        none of their forwards.
        """
        self.close()
        self._travelling = travelling
        may_learn = [w for w in outside if w.is_floating_point() and not w.is_inference()]
        with contextlib.ExitStack() as undo:
            for weight in may_learn:  # Torch hooks only a weight that requires grad.
                undo.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_()
            self.watch()

    def watch(self) -> None:
        """Catch up with the weights that have begun to learn, or that are no longer ours."""
        weights = self._find_weights()
        with plain_mode():
            for weight in self._hooks.keys() - weights:
                self._unwatch(weight)
            self._watch([weight for weight in weights if weight.requires_grad])

    def _unwatch(self, weight: torch.Tensor) -> None:
        for handle in self._hooks.pop(weight):
            handle.remove()
        self._scripts_hooks.restore(weight)

    def _watch(self, learners: Sequence[torch.Tensor]) -> None:
        with plain_mode():
            for weight in learners:
                if weight not in self._hooks:
                    if _watchers_of(weight):
                        self._has_given_up_ddp = True  # To average again after it does no harm.
                    before = weight.register_hook(WeakCallback(self._pre_accumulate))
                    after = WeakCallback(self._post_accumulate)
                    self._hooks[weight] = [before, weight.register_post_accumulate_grad_hook(after)]

    def let_go_of_buckets(self) -> None:
        """Call this before any weight moves."""
        self._overlap = self._backward = None

    def close(self) -> None:
        self.let_go_of_buckets()
        for weight in list(self._hooks):
            self._unwatch(weight)

    def make_alike(self, weights: Sequence[torch.Tensor]) -> bool:
        """Give rank 0's values to those that have yet to learn, and say whether there were any."""
        new = [weight for weight in weights if not self._is_alike(weight)]
        if not new:
            return False
        with plain_mode():
            self._meet(f"start to train {described(new)}", None)
            self._ranks.broadcast(new, self._device)
        self._alike.update({id(weight): weakref.ref(weight) for weight in new})
        return True

    def refuse_unaveraged(self, weights: Sequence[torch.Tensor], is_attached: bool) -> None:
        """These whole weights have gradients, and an optimizer is about to step them.

        One that is not attached here may have weights that another Placer averages, or none does.
        """
        if weights and self._backward is not None and self._backward() is not None:
            raise StateError(_USED_EARLY)
        if is_attached:
            missed = [weight for weight in weights if not self._is_alike(weight)]
        else:
            self.watch()
            missed = [w for w in weights if not any(r._is_alike(w) for r in _watchers_of(w))]
        if missed:
            raise StateError(
                f"the optimizer has {described(missed)} whose gradients were not averaged over "
                "the ranks, so the replicas would drift apart. Call placer.attach(optimizer) "
                "before the first forward, and again after the optimizer gains weights."
            )

    def _is_alike(self, weight: torch.Tensor) -> bool:
        return id(weight) in self._alike and self._alike[id(weight)]() is weight

    def _learners(self) -> tuple[list[torch.Tensor], str]:
        """Those that require grad, and a phrase that differs on a rank that has others."""
        weights = self._find_weights()
        with plain_mode():
            indices = tuple(index for index, weight in enumerate(weights) if weight.requires_grad)
        return [weights[i] for i in indices], f"{len(indices)} weights (set {hash(indices) % 9973})"

    # Backward.

    def _pre_accumulate(self, _: torch.Tensor) -> None:
        if self._backward is not None and self._backward() is None:  # The last one failed.
            self.let_go_of_buckets()
        if self._backward is not None or torch_private.is_only_asking_for_gradients():
            return
        backward = _Backward(self._finish)
        self._backward = weakref.ref(backward)
        backward.await_end()
        with plain_mode():
            for weight in self._hooks:
                self._scripts_hooks.defer(weight)
            if self._overlaps:
                backward.by_ddp = self._start_overlap()

    def _post_accumulate(self, weight: torch.Tensor) -> None:
        if self._backward is not None and (backward := self._backward()) is not None:
            backward.arrivals[weight] += 1

    def _start_overlap(self) -> set[int]:
        """Return the ids of the weights that DDP will average in this backward."""
        if self._overlap is not None and not self._overlap.is_intact:
            self._overlap = None
        own: bool | str | None = None
        if self._overlap is not None:
            own = self._overlap.is_reached if self._overlap.has_gradients_to_itself else _NO_DDP
        answers = self._meet("run a backward", _NO_DDP if self._has_given_up_ddp else own)
        if _NO_DDP in answers:
            self._overlap, self._has_given_up_ddp = None, True
        elif None in answers:
            self._overlap = None
            self._overlap = self._new_overlap()
        elif not all(answers):
            return set()
        if self._overlap is None:
            return set()
        self._overlap.arm()
        return set(map(id, self._overlap.weights))

    def _new_overlap(self) -> _Overlap | None:
        learners, phrase = self._learners()
        self._meet(f"run a backward for {phrase}", None)
        left_out = set(self._on_any_rank(learners, self._is_not_for_ddp))
        weights = [weight for weight in learners if weight not in left_out]
        return _Overlap(weights, self._ranks.group) if weights else None

    def _is_not_for_ddp(self, weight: torch.Tensor) -> bool:
        if weight.device != self._device or id(weight) in self._travelling:
            return True
        return weight.grad is not None or not torch_private.will_run(_accumulator(weight))

    def _finish(self, backward: _Backward) -> None:
        learners, phrase = self._learners()
        self._meet(f"average the gradients of {phrase}", None)
        with plain_mode():
            unwatched = [weight for weight in learners if weight not in self._hooks]
            self._watch(unwatched)
            if backward.has_lost_a_gradient or any(map(self._scripts_hooks.defer, unwatched)):
                raise StateError(_USED_EARLY)
            with_gradient = self._on_any_rank(learners, lambda weight: weight.grad is not None)
            for bucket in _buckets(self._on_any_rank(with_gradient, backward.leaves_unaveraged)):
                self._average(bucket)
            if backward.by_ddp and self._overlap is not None:
                self._overlap.hand_out_gradients()
            hooked = self._on_any_rank(with_gradient, self._scripts_hooks.waiting_on)
            hooked = self._on_any_rank(hooked, backward.has_reached)
        self._backward = None
        self.make_alike(with_gradient)
        if hooked:
            self._scripts_hooks.run(hooked)

    def _on_any_rank(
        self, weights: Sequence[torch.Tensor], test: Callable[[torch.Tensor], object]
    ) -> list[torch.Tensor]:
        """Those for which the test holds on any rank."""
        if not weights:
            return []
        flags = torch.tensor([bool(test(w)) for w in weights], dtype=torch.uint8, device="cpu")
        dist.all_reduce(flags, dist.ReduceOp.MAX, group=self._ranks.group)
        return list(itertools.compress(weights, flags.tolist()))

    def _average(self, weights: list[torch.Tensor]) -> None:
        sizes = [weight.numel() for weight in weights]
        flat = torch.empty(sum(sizes), dtype=weights[0].dtype, device=self._device)
        pairs = []
        for weight, part in zip(weights, flat.split(sizes), strict=True):
            if weight.grad is None:  # Only another rank's batch has reached it.
                weight.grad = torch.zeros_like(weight)
            pairs.append((weight.grad, part.view_as(weight).copy_(weight.grad)))
        dist.all_reduce(flat.div_(self._ranks.size), group=self._ranks.group)
        for gradient, average in pairs:
            gradient.copy_(average)


def _watchers_of(weight: torch.Tensor) -> list[Replicas]:
    return [each for each in gradient_hook_owners([weight]) if isinstance(each, Replicas)]


def _accumulator(weight: torch.Tensor) -> Any:
    """The node that adds to its `.grad`. A weight that changes device or dtype gets another."""
    return torch.autograd.graph.get_gradient_edge(weight).node


def _buckets(weights: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    for dtype in dict.fromkeys(weight.dtype for weight in weights):
        bucket: list[torch.Tensor] = []
        nbytes = 0
        for weight in (each for each in weights if each.dtype == dtype):
            if bucket and nbytes + weight.nbytes > BUCKET_BYTES:
                yield bucket
                bucket, nbytes = [], 0
            bucket.append(weight)
            nbytes += weight.nbytes
        yield bucket


def described(weights: Sequence[torch.Tensor]) -> str:
    return f"{len(weights)} weights with {sum(weight.numel() for weight in weights):,} values"
