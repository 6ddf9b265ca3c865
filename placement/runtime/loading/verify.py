"""Deciding what may be released: only what the loader is proved to give back bit for bit."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs
import torch

from placement.errors import PlanError, StateError, first_line
from placement.log import logger
from placement.runtime.libraries.quantizers.registry import is_quantized
from placement.runtime.loading.origin import folder_of
from placement.runtime.loading.recipes import KeyMatcher, Recipe, WeightSource
from placement.runtime.loading.released import ReleasedSpan
from placement.runtime.loading.weight_files import StoredWeights
from placement.runtime.memory.devices import CPU
from placement.runtime.memory.fingerprint import FingerprintBatch, fingerprints
from placement.runtime.memory.host import Fingerprint, HostMemory
from placement.runtime.memory.spans import Layout, Span, raw_bytes
from placement.runtime.memory.transfers import CopyBatch
from placement.runtime.modules.inventory import ComponentInventory, TensorRef
from placement.units import format_size


class Conversion(NamedTuple):
    """How a weight may have come from its file: through which dtype, and quantised where."""

    via: torch.dtype | None
    device: torch.device


@attrs.frozen(eq=False)
class Leaf:
    """A tensor that covers its whole span, so that its value restores every alias in it."""

    span: Span
    tensor: torch.Tensor
    layout: Layout


class _Proof(NamedTuple):
    """A way that reproduced a weight from the files with this stamp."""

    stamp: object
    key: str
    conversion: Conversion
    given: frozenset[tuple[int, Fingerprint]]
    """The id of each tensor that it gave. An alias has the same fingerprint, and is not given."""


class ReleaseVerifier:
    """Knows each component's loader, and proves that it gives back the weights as they are now.

    A proof reads the checkpoint, so it is remembered. It stands for as long as the files are
    untouched and the weight has the same fingerprint.
    """

    def __init__(
        self, sources: Mapping[str, WeightSource], accelerator: torch.device, is_lenient: bool
    ) -> None:
        self.is_lenient = is_lenient
        """Whether a component with no loader is parked if no folder is found to give it back.

        That is so under a plan that `fit` may have made, which cannot know where modules are from.
        """
        self.sources = sources
        """The loaders that were given."""
        self.quantized_on: dict[str, torch.device] = {}
        """Where we quantise a component as it loads. Its proofs are tried there first."""
        self.trusted: set[str] = set()
        """The components that their loaders once gave. A layer that is new since is parked."""
        self._origins: WeakKeyDictionary[Any, WeightSource | None] = WeakKeyDictionary()
        self._accelerator = accelerator
        self._proofs: WeakKeyDictionary[Any, dict[str, _Proof]] = WeakKeyDictionary()

    def source_of(self, component: ComponentInventory) -> WeightSource | None:
        """Its loader, or else the folder that it came from."""
        name, root = component.name, component.roots[0]
        if name in self.sources:
            return self.sources[name]
        is_new = root not in self._origins and len(component.roots) == 1
        if is_new and (folder := folder_of(root, name)):
            self._origins[root] = WeightSource(name, folder)
        return self._origins.get(root)

    def require_source(self, component: ComponentInventory) -> WeightSource:
        name, source = component.name, self.source_of(component)
        if source is None:
            raise PlanError(
                f"{name!r} is released or has disk_blocks, but nothing could refill it. Pass "
                f"loaders={{{name!r}: path}} to the Placer, or use Placer.from_pretrained."
            )
        return source

    def verify(
        self, component: ComponentInventory, spans: list[Span], host: HostMemory
    ) -> list[ReleasedSpan]:
        """A record for each of a component's spans that its loader gives back."""
        name = component.name
        if not self.is_lenient or name in self.sources or name in self.trusted:
            return self._verify(self.require_source(component), component, spans, host)
        source, records = self.source_of(component), []
        try:
            records = self._verify(source, component, spans, host) if source else []
        except StateError as error:
            logger.info("%r is parked, and not released: %s", name, error)
        if not records:
            self._origins[component.roots[0]] = None
        return records

    def _verify(
        self,
        source: WeightSource,
        component: ComponentInventory,
        spans: list[Span],
        host: HostMemory,
    ) -> list[ReleasedSpan]:
        source = source.for_model(component.roots[0])
        checkpoint = _open(source, component)
        keys = KeyMatcher(component, checkpoint)
        # Emptying a tensor that the loader itself holds would destroy what is to refill it.
        spans = [s for s in spans if checkpoint.held.isdisjoint(id(t) for t, _ in s.members)]
        prints = _fingerprints(spans, host)
        parts = _parts_by_weight(component, spans)
        first = self.quantized_on.get(component.name, CPU)
        conversions = [
            Conversion(via, device)
            for device in dict.fromkeys((first, CPU, self._accelerator))
            for via in (None, torch.bfloat16, torch.float16)
        ]
        records: dict[Span, ReleasedSpan] = {}
        lost = 0
        for ref, leaves in parts:
            optional = ref.kind == "buffer" or id(ref.tensor) in component.adapters
            was_proved = ref.key in self._proofs.get(ref.holder, ())
            is_new = component.name in self.trusted and not was_proved
            may_lack = optional or (is_new and keys.find(ref) is None)
            key = keys.find(ref) if may_lack else keys.require(ref)
            if key is None:
                continue
            wanted = {leaf: prints[leaf.span] for leaf in leaves}
            recipe, matched = self._prove(source, checkpoint, ref, key, wanted, conversions)
            for leaf in matched:
                records[leaf.span] = ReleasedSpan(
                    leaf.span,
                    recipe,
                    leaf.tensor,
                    leaf.layout,
                    prints[leaf.span],
                    stamp=checkpoint.stamp,
                )
            if not matched and not optional:
                lost += sum(leaf.span.nbytes for leaf in leaves)
        if records:
            self.trusted.add(component.name)
        proved = sum(span.nbytes for span in records)
        total = format_size(sum(span.nbytes for span in spans))
        logger.debug(
            "%r: its loader gives back %s of %s", component.name, format_size(proved), total
        )
        if lost > proved:
            warnings.warn(
                f"{format_size(lost)} of {component.name!r} differ from {checkpoint.label}, "
                "and are parked on the host instead of released. Is it the right checkpoint?",
                stacklevel=2,
            )
        return list(records.values())

    def _prove(
        self,
        source: WeightSource,
        checkpoint: StoredWeights,
        ref: TensorRef,
        key: str,
        wanted: Mapping[Leaf, Fingerprint],
        conversions: list[Conversion],
    ) -> tuple[Recipe, list[Leaf]]:
        """The recipe that gives a weight's present bytes, and the leaves that it gives."""
        proofs = self._proofs.setdefault(ref.holder, {})
        proof = proofs.get(ref.key)
        if proof and checkpoint.stamp and (proof.stamp, proof.key) == (checkpoint.stamp, key):
            matched = [leaf for leaf in wanted if (id(leaf.tensor), wanted[leaf]) in proof.given]
            if len(matched) == len(proof.given):
                return Recipe(source, ref, key, *proof.conversion), matched
        for conversion in conversions:
            if conversion.device != CPU and not is_quantized(ref.tensor):
                continue
            recipe = Recipe(source, ref, key, *conversion)
            values = _values_or_none(recipe, checkpoint)
            given = [leaf for leaf in wanted if id(leaf.tensor) in values]
            if given and all(_gives(values[id(leaf.tensor)], leaf, wanted[leaf]) for leaf in given):
                prints = frozenset((id(leaf.tensor), wanted[leaf]) for leaf in given)
                proofs[ref.key] = _Proof(checkpoint.stamp, key, conversion, prints)
                # The next weight most likely came the same way.
                conversions.insert(0, conversions.pop(conversions.index(conversion)))
                return recipe, given
        return Recipe(source, ref, key), []


def _values_or_none(recipe: Recipe, checkpoint: StoredWeights) -> dict[int, torch.Tensor]:
    """A quantiser that raises, as a release of it that we do not know may, is no match."""
    try:
        return recipe.values(checkpoint)
    except StateError:
        raise
    except Exception as error:
        logger.debug("%r is not reproduced: %s", recipe.key, first_line(error))
        return {}


def _open(source: WeightSource, component: ComponentInventory) -> StoredWeights:
    """A loader that asks the component for its weights would pass every proof, and lose them."""

    def refuse(*_: object) -> None:
        raise PlanError(
            f"the loader of {component.name!r} reads the component's own state_dict, which a "
            "release empties. Give a checkpoint, or a callable that reads one."
        )

    with contextlib.ExitStack() as stack:
        for root in component.roots:
            stack.enter_context(root.register_state_dict_pre_hook(refuse))
        return source.open()


def _parts_by_weight(
    component: ComponentInventory, spans: list[Span]
) -> list[tuple[TensorRef, list[Leaf]]]:
    """Each parameter and buffer, with the leaves that are it, its payload or its state."""
    leaves = {
        id(tensor): Leaf(span, tensor, layout)
        for span in spans
        for tensor, layout in span.members
        if span.nbytes and tensor.nbytes == span.nbytes and not layout.conjugate
    }
    weights: dict[int, tuple[TensorRef, list[Leaf]]] = {}
    for ref in component.parameters_and_buffers():
        weights.setdefault(id(ref.tensor), (ref, []))
    for ref in component.refs:
        weight = id(ref.weight)
        if ref.kind != "gradient" and weight in weights and id(ref.tensor) in leaves:
            weights[weight][1].append(leaves.pop(id(ref.tensor)))
    return [pair for pair in weights.values() if pair[1]]


def _gives(value: torch.Tensor, leaf: Leaf, fingerprint: Fingerprint) -> bool:
    layout = leaf.layout
    if value.shape != layout.shape:
        return False
    if (value.dtype, value.stride()) == (layout.dtype, layout.stride):
        buffer = raw_bytes(value.untyped_storage(), Layout.of(value).offset, value.nbytes)
    else:
        buffer = torch.empty(leaf.span.nbytes, dtype=torch.uint8, device=CPU)
        layout.over(buffer).copy_(value)
    return fingerprints([buffer.cpu()]) == [fingerprint]


def _fingerprints(spans: list[Span], host: HostMemory) -> dict[Span, Fingerprint]:
    """Releasing is the way out of a full device, so it must work without room for the scratch."""
    batch = FingerprintBatch[Span](CopyBatch(), host)
    if batch.add_if_room({span: span.bytes() for span in spans}):
        return batch.read()
    return {span: fingerprints([span.bytes().cpu()])[0] for span in spans}
