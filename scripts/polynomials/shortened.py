"""Tracing a deep denoiser in a fraction of the time, by leaving out blocks that only repeat.

Of a long run of like blocks, the first two and the last two are kept. What the second leaves
behind is counted once more for each block that was left out. Memory changes by the same bytes from
one such block to the next, so the peak is in a block that is kept.
"""

import copy
import functools
import itertools
import math

import attrs
import torch
from torch import nn

from placement.estimate.tracing.describe import on_meta, table_of
from placement.estimate.tracing.recorder import Lifetime
from placement.estimate.tracing.trace import record, set_up, with_host_masks_if_need_be
from placement.models.table import DENOISER
from placement.runtime.libraries.torch_private import tree_leaves
from placement.runtime.modules.blocks import find_blocks
from placement.runtime.modules.build import build

KEPT = 4
SHORTEST_RUN = 8


class Tracer:
    """Traces one component again and again. It is built once, and each trace gets a copy."""

    def __init__(self, spec, shorten=True):
        self.spec = spec
        with on_meta():
            self._model = build(spec)
        is_denoiser = table_of(self._model, spec).geometry.kind == DENOISER
        whole = find_blocks([self._model])
        self.runs = _shorten(self._model) if shorten and is_denoiser else []
        kept = [whole.index(block) for block in find_blocks([self._model])]
        ranges = itertools.starmap(range, itertools.pairwise([*kept, len(whole)]))
        self._stands_for = dict(enumerate(ranges))
        """For each block that is kept: its index in the whole model, and those of any gap."""
        self._rows = table_of(self._model, spec).rows

    def timeline(self, settings, sizes):
        """As if the model had all its blocks."""
        attempt = functools.partial(self._timeline, settings, sizes)
        return with_host_masks_if_need_be(attempt, self.spec, settings)

    def _timeline(self, settings, sizes, masks_on_host):
        model, tick = copy.deepcopy(self._model), itertools.count().__next__
        models = set_up(model, self.spec, self._rows, settings, sizes)
        watches = [_Watch(model, paths, left_out, tick) for paths, left_out in self.runs]
        timeline = record(models, settings, sizes, masks_on_host, tick)
        grown = {}
        for key in ("resident", "offloaded", "saved"):
            lifetimes = getattr(timeline, key)
            copies = [each for watch in watches for each in watch.left_out(lifetimes, key)]
            grown[key] = [*lifetimes, *copies]
        return attrs.evolve(timeline, stretches=self._all_stretches(timeline.stretches), **grown)

    def _all_stretches(self, stretches):
        """Each missing block does what the one before the gap does, in both directions."""
        found = []
        for stretch in stretches:
            blocks = self._stands_for.get(stretch.block, [stretch.block])
            for block in reversed(blocks) if stretch.is_backward else blocks:
                found.append(attrs.evolve(stretch, block=block))
        return found

    def trace(self, settings, sizes):
        return self.timeline(settings, sizes).summary()


def _shorten(model):
    """Return, for each run that was cut, the paths of its kept blocks and how many are gone."""
    blocks, cuts = set(find_blocks([model])), []
    for stack in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        for _, group in itertools.groupby(list(stack), key=_shapes):
            run = list(group)
            if len(run) >= SHORTEST_RUN and run[0] in blocks:
                start = list(stack).index(run[2])
                del stack[start : start + len(run) - KEPT]
                cuts.append(([*run[:2], *run[-2:]], len(run) - KEPT))
    paths = {module: path for path, module in model.named_modules()}
    return [([paths[block] for block in kept], count) for kept, count in cuts]


def _shapes(block):
    return [(name, parameter.shape) for name, parameter in block.named_parameters()]


class _Watch:
    """Notes when the forward and the backward of each kept block of one run begin."""

    def __init__(self, model, paths, count, tick):
        self._count, self._tick = count, tick
        self._forward, self._backward = {}, {}
        for index, path in enumerate(paths):
            block = model.get_submodule(path)
            block.register_forward_pre_hook(lambda *_, i=index: self._note(self._forward, i))
            block.register_forward_hook(lambda _, __, out, i=index: self._await_backward(i, out))

    def _note(self, moments, index):
        """Checkpointing calls a block a second time, and it may have several outputs."""
        moments.setdefault(index, self._tick())

    def _await_backward(self, index, output):
        for leaf in tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                leaf.grad_fn.register_prehook(lambda _: self._note(self._backward, index))

    def left_out(self, lifetimes, key):
        """The storages of the missing blocks, which would run between the second and the third."""
        _, second, third, last = (self._forward[index] for index in range(KEPT))
        first_back, second_back, _, last_back = (
            self._backward.get(index, math.inf) for index in range(KEPT)
        )
        for lifetime in lifetimes:
            born, died = lifetime.born, lifetime.died
            if second < born < third and (died > last or key == "saved"):
                born, died = third, second_back if last_back < died < first_back else died
            elif second_back < born < first_back and died == math.inf:  # A weight's gradient.
                born = second_back + 0.5
            else:
                continue
            yield Lifetime(lifetime.shape, lifetime.itemsize * self._count, born, died)
