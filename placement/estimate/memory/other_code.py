"""What a call takes in another trainer's code, where a trace of diffusers and PEFT differs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from placement.estimate.habits import HiddenStates, Network
from placement.estimate.memory.calls import Call
from placement.estimate.memory.weights import ComponentWeights
from placement.estimate.run import Run
from placement.models.table import Row
from placement.models.trace_settings import NO_BLOCK, Trace, Usage
from placement.plan.roles import DENOISERS

# One score of plain attention under autocast: in 16 bits, and again in fp32 out of the softmax.
_KEPT_PER_SCORE = 6
_PASSING_PER_SCORE = 8
"""Its gradient, on both sides of the softmax."""


def own_trace(run: Run, call: Call) -> Trace | None:
    """A step of the trainer's own network, if it has one for this call."""
    component, settings, _ = call
    network, weights, learners = run.habits.network, component.weights, component.learners
    if network is None or weights is None or component.role not in DENOISERS:
        return None
    if settings.task != "train" or (learners and learners.base_bytes):
        return None
    taken = _hidden_states(network, call, weights)
    quantized = [weight.row for weight in weights.weights if weight.itemsize == 1]
    unpacked = _in_16_bits(quantized, settings.checkpointing)
    gradients = learners.gradient_bytes if learners else 0
    if not settings.checkpointing:
        kept = taken.unsaved + unpacked + gradients // 2  # Autocast's copy of the adapter.
        usage = Usage(max(kept, gradients), kept)
        return Trace(usage, usage)
    at_the_end = max(taken.offloaded, taken.last_block) + gradients + unpacked
    at_the_start = taken.saved + taken.last_block + unpacked
    resident = Usage(max(at_the_start, at_the_end), taken.saved)
    return Trace(resident, Usage(at_the_end, host=taken.saved))


def _hidden_states(network: Network, call: Call, weights: ComponentWeights) -> HiddenStates:
    """The bytes of the whole batch."""
    sizes = call.sizes
    patch = weights.table.geometry.scale
    image = sizes.frames * (sizes.height // patch) * (sizes.width // patch)
    caption = network.padded_caption or sizes.tokens
    unit = sizes.batch * network.width * (2 if call.settings.autocast else 4)
    per_token = zip(network.image, network.caption or network.image, strict=True)
    return HiddenStates(*(unit * (image * own + caption * text) for own, text in per_token))


def _in_16_bits(rows: Iterable[Row], is_checkpointed: bool) -> int:
    """Copies of these weights wait for backward: all of them, or those of one recomputed block."""
    by_block: Counter[int] = Counter()
    for row in rows:
        by_block[row.block] += 2 * row.numel
    if not is_checkpointed:
        return by_block.total()
    del by_block[NO_BLOCK]
    return max(by_block.values(), default=0)


def beyond_trace(run: Run, call: Call, is_traced: bool) -> int:
    """The bytes to add to a call's peak."""
    weights = call.component.weights
    if weights is None:
        return 0
    extra = _for_adapter(run, call, weights, is_traced) if call.settings.lora else 0
    if call.component.role in DENOISERS:
        extra += _attention_scores(run, call)
        if call.settings.task == "infer" and run.habits.samples_unquantized:
            extra += sum(weight.numel for weight in weights.weights if weight.itemsize == 1)
    elif swapping := run.habits.swapping.get(call.component.name):
        extra += swapping.head_copies * max(weight.nbytes for weight in weights.weights)
    return extra


def stale_prefetches(run: Run, call: Call) -> int:
    swapping = run.habits.swapping.get(call.component.name)
    return int(swapping.stale_share * sum(call.component.streamed.values())) if swapping else 0


def _for_adapter(run: Run, call: Call, weights: ComponentWeights, is_traced: bool) -> int:
    """A trace has a small LoRA in its place."""
    adapter, trains = run.habits.adapter, call.settings.task == "train"
    if adapter is None:
        return 0
    gradients = weights.adapter_bytes if trains and is_traced else 0
    if not adapter.builds_weights:
        return gradients
    layers = adapter.layers(weights.table.rows)
    being_built = 2 * 4 * max((row.numel for row in layers), default=0)
    kept = _in_16_bits(layers, call.settings.checkpointing) if trains else 0
    # Without checkpointing, each gradient takes the place of a weight that was kept.
    both = gradients + kept if call.settings.checkpointing else max(gradients, kept)
    return being_built + both


def _attention_scores(run: Run, call: Call) -> int:
    sizes, settings = call.sizes, call.settings
    largest = total = 0
    for attention in run.habits.plain_attention:
        tokens = (sizes.height // attention.stride) * (sizes.width // attention.stride)
        scores = sizes.batch * attention.heads * tokens**2
        largest, total = max(largest, scores), total + attention.layers * scores
    if settings.task != "train":
        return _PASSING_PER_SCORE * largest
    kept = largest if settings.checkpointing else total
    return _KEPT_PER_SCORE * kept + _PASSING_PER_SCORE * largest
