"""A model's bytes under a plan: each weight's size, who shares it, and whether it learns.

`fit` estimates hundreds of plans that differ only in where things are. So all of this is worked
out once per model, dtypes and trainability, and remembered.
"""

from __future__ import annotations

import functools
import glob
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from typing import NamedTuple

from placement.checkpoints.packings import is_gguf
from placement.estimate.memory.allowance import gap_beside
from placement.models.lora import as_default_adapter
from placement.models.parameters import TableParameters
from placement.models.table import ADAPTER, BUFFER, INACTIVE_ADAPTER, LINEAR, TOKENS, Row
from placement.models.trace_settings import NO_BLOCK
from placement.plan import parameters as rules
from placement.plan.parallel import BUCKET_BYTES
from placement.plan.parameters import Key
from placement.plan.quantization import NF4, quantized_bytes, unpacking_bytes
from placement.plan.roles import Roles
from placement.plan.state import SELECTORS, Place, State
from placement.units import DTYPE_BYTES

# CUDA's allocator hands out multiples of this.
GRANULE = 512

Keys = frozenset[Key]
Trainability = tuple[tuple[str, State], ...]
"""What a phase says about learning, and nothing else, in a form that can be a key."""


class Weight(NamedTuple):
    key: Key
    row: Row
    numel: int
    itemsize: int
    nbytes: int
    """The memory that it accounts for. That is none if it is an alias of an earlier weight."""
    unpacking: int = 0
    """What one use of it takes, if it stays packed."""
    ranks: int = 1
    """How many ranks it is sharded across. `nbytes` is then one rank's, and `numel` the whole's."""

    @property
    def own_numel(self) -> int:
        """A rank's values. FSDP2 pads the rows, so that each rank has as many."""
        if self.ranks == 1:
            return self.numel
        rows = self.row.shape[0]
        return -(-rows // self.ranks) * (self.numel // rows)

    @property
    def file_bytes(self) -> int:
        """What reading it takes from the disk."""
        return self.row.stored.nbytes if self.row.stored else self.nbytes

    @property
    def gradient_bytes(self) -> int:
        return self.own_numel * self.itemsize

    @property
    def payload_bytes(self) -> int:
        """Its largest allocation. A quantised weight's scales have one of their own."""
        if self.itemsize > 1:
            return self.nbytes
        return min(self.nbytes, self.numel if self.nbytes >= self.numel else self.numel // 2)

    @property
    def is_adapter(self) -> bool:
        return self.row.kind in (ADAPTER, INACTIVE_ADAPTER)


class WeightSet:
    """Some weights, and their totals. It never changes, so it remembers its subsets."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self.weights = list(weights)
        self.count = sum(weight.numel for weight in self.weights)
        self.nbytes = sum(weight.nbytes for weight in self.weights)
        self.gradient_bytes = sum(weight.gradient_bytes for weight in self.weights)
        self.adapter_bytes = sum(weight.nbytes for weight in self.weights if weight.is_adapter)
        self.base_bytes = self.nbytes - self.adapter_bytes
        self.gathered_bytes = sum(w.nbytes * w.ranks for w in self.weights if w.ranks > 1)
        """Those that are sharded, when they are whole."""
        self.whole_bytes = sum(weight.nbytes * weight.ranks for weight in self.weights)
        self._subsets: dict[Keys, WeightSet] = {}
        self._remainders: dict[Keys, WeightSet] = {}

    def among(self, keys: Keys) -> WeightSet:
        if keys not in self._subsets:
            self._subsets[keys] = WeightSet(w for w in self.weights if w.key in keys)
        return self._subsets[keys]

    def without(self, keys: Keys) -> WeightSet:
        if keys and keys not in self._remainders:
            self._remainders[keys] = WeightSet(w for w in self.weights if w.key not in keys)
        return self._remainders.get(keys, self)

    @functools.cached_property
    def slack(self) -> int:
        """What the allocator adds to these bytes."""
        slack = 0
        for weight in self.weights:
            slack += -weight.nbytes % GRANULE
            if weight.row.kind == LINEAR and weight.itemsize == 1:
                slack += 2 * GRANULE  # Its scales and its code table are allocations of their own.
        return slack

    @functools.cached_property
    def is_unpacked(self) -> bool:
        """Whether all of them are parameters of 16 bits or more."""
        return all(weight.itemsize > 1 and weight.row.kind != BUFFER for weight in self.weights)

    @functools.cached_property
    def largest_bucket(self) -> int:
        """The most of their gradients that one all-reduce takes, of those that are not sharded."""
        sizes = [weight.gradient_bytes for weight in self.weights if weight.ranks == 1]
        return max([min(BUCKET_BYTES, sum(sizes)), *sizes])

    @functools.cached_property
    def scale_bytes(self) -> int:
        return sum(weight.nbytes - weight.payload_bytes for weight in self.weights)

    @functools.cached_property
    def gaps(self) -> int:
        """What the allocator reserves beside them."""
        return sum(gap_beside(weight.payload_bytes) for weight in self.weights)

    @functools.cached_property
    def by_block(self) -> Counter[int]:
        sizes: Counter[int] = Counter()
        for weight in self.weights:
            sizes[weight.row.block] += weight.nbytes
        return sizes

    @functools.cached_property
    def file_bytes_by_block(self) -> Counter[int]:
        sizes: Counter[int] = Counter()
        for weight in self.weights:
            sizes[weight.row.block] += weight.file_bytes
        return sizes

    @functools.cached_property
    def blocks(self) -> dict[int, WeightSet]:
        """The weights of each block that has any, in order, after those of `NO_BLOCK`."""
        groups: dict[int, list[Weight]] = {}
        for weight in self.weights:
            groups.setdefault(weight.row.block, []).append(weight)
        return {block: WeightSet(groups[block]) for block in sorted(groups)}

    def streamable_in(self, blocks: Iterable[int], staying: Keys) -> list[int]:
        """The bytes that streaming each of these blocks would keep on the host."""
        learning = self.among(staying).by_block
        return [self.by_block[block] - learning[block] for block in blocks]


class ComponentWeights(WeightSet):
    """All the weights of one component, whether it shares them or not.

    With several `ranks`, they are those of one rank under FSDP2.
    """

    def __init__(
        self,
        parameters: TableParameters,
        dtypes: Mapping[Key, str],
        trainable: Set[Key],
        ranks: int,
    ) -> None:
        whole = list(_weigh_component(parameters, dtypes, trainable))
        super().__init__(_of_one_rank(whole, parameters, ranks) if ranks > 1 else whole)
        self.unsharded = Keys(weight.key for weight in self.weights if weight.ranks == 1)
        self.unpacking = max((weight.unpacking for weight in self.weights), default=0)
        """Packed weights are unpacked one at a time."""
        self.parameters = parameters
        self.table = parameters.table
        base = [w for w in self.weights if w.row.kind != BUFFER and not w.is_adapter]
        self.base_count = sum(weight.numel for weight in base)
        itemsizes = Counter(w.itemsize for w in base if not w.row.kept and w.itemsize > 1)
        self.base_itemsize = max(itemsizes, key=itemsizes.__getitem__, default=4)
        self.first_adapter = next((w for w in self.weights if w.row.kind == ADAPTER), None)
        self.largest = sorted(whole, key=lambda w: (-w.nbytes, w.row.name))[:10]
        self.selectors_for = functools.cache(self._selectors_for)

    def _selectors_for(self, learners: WeightSet | None, asked: tuple[str, ...]) -> tuple[str, ...]:
        """Selectors that match exactly these learners in the model that a trace builds.

        They may be more than was asked for, if another component shares some.
        """
        if learners is None or not learners.weights:
            return ()
        keys = {weight.key for weight in learners.weights}
        if self.table.is_prepared:  # A glob may rely on names that only the live model has.
            asked = tuple(selector for selector in asked if selector in SELECTORS)
        for selectors in (asked, ("lora",), ("all",)):
            if rules.select(self.parameters, selectors) == keys:
                return selectors
        return tuple(glob.escape(as_default_adapter(w.row.name)) for w in learners.weights)


def _weigh_component(
    parameters: TableParameters, dtypes: Mapping[Key, str], trainable: Set[Key]
) -> Iterable[Weight]:
    method = parameters.settings.quantize
    counted = set()
    for key, row in parameters.rows.items():
        numel, itemsize = row.numel, row.itemsize
        if row.live and parameters.table.is_prepared:
            nbytes = 0 if row.live.memory in counted else row.live.nbytes
            counted.add(row.live.memory)
        elif method and key in parameters.quantized:
            itemsize, nbytes = 1, parameters.settings.quantized_bytes(method, row)
        else:
            itemsize = DTYPE_BYTES[dtypes[key]] if key in dtypes else itemsize
            nbytes = numel * itemsize
        if row.stored and row.is_packed and key not in trainable:
            # Of a table of tokens, only the rows in use are unpacked, unless it is the head too.
            is_lookup = row.kind == TOKENS and not any("lm_head" in name for name in row.aliases)
            unpacking = unpacking_bytes(is_gguf(row.stored.dtype), numel, itemsize)
            nbytes = row.stored.nbytes if nbytes else 0
            yield Weight(key, row, numel, 1, nbytes, 0 if is_lookup else unpacking)
        else:
            yield Weight(key, row, numel, itemsize, nbytes)


def _of_one_rank(weights: list[Weight], parameters: TableParameters, ranks: int) -> list[Weight]:
    """FSDP2 takes one dtype for a block, which is the one that has most of its bytes."""
    is_nf4 = NF4 in (parameters.settings.quantize, parameters.table.quantize)

    def may_shard(weight: Weight) -> bool:
        row = weight.row
        if row.block == NO_BLOCK or row.kind == BUFFER or row.name in parameters.table.first:
            return False
        is_plain = weight.itemsize > 1 or is_nf4
        return is_plain and bool(row.shape and weight.nbytes) and not weight.is_adapter

    by_itemsize: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for weight in filter(may_shard, weights):
        by_itemsize[weight.row.block][weight.itemsize] += weight.numel * weight.itemsize
    dominant = {block: sizes.most_common(1)[0][0] for block, sizes in by_itemsize.items()}
    found = []
    for weight in weights:
        shard = weight._replace(ranks=ranks)
        if not may_shard(weight) or weight.itemsize != dominant[weight.row.block]:
            found.append(weight)
        elif weight.itemsize > 1:
            found.append(shard._replace(nbytes=shard.gradient_bytes))
        else:  # Its scales stay whole, so they count as a buffer with a key of its own.
            packed, row = weight.numel // 2, weight.row._replace(kind=BUFFER)
            found.append(shard._replace(nbytes=-(-packed // ranks)))
            found.append(Weight(~weight.key, row, 0, 4, quantized_bytes(NF4, row.shape) - packed))
    return found


class SharedWeights(NamedTuple):
    """The weights that the same components hold, and that are now in the same place.

    Each byte of a model is in exactly one such set. Without sharing, that is a whole component.
    """

    holders: tuple[str, ...]
    place: str
    weights: WeightSet


class ModelWeights:
    """The weights of every component whose size is known, cast as the plan says.

    `ranks` has the components that are sharded, each with the number of its shards.
    """

    def __init__(
        self,
        roles: Roles,
        parameters: Mapping[str, TableParameters],
        dtypes: Mapping[str, str],
        phases: Collection[Trainability],
        ranks: Mapping[str, int],
    ) -> None:
        self.roles = roles
        self.parameters = parameters
        trainable = rules.ever_trainable(parameters, map(dict, phases))
        wanted = rules.wanted_dtypes(roles, dtypes, parameters, trainable)
        self.components = {
            name: ComponentWeights(own, wanted, trainable, ranks.get(name, 1))
            for name, own in parameters.items()
        }
        self.by_holders = _group_by_holders(self.components)
        # Equal sets are one object, since comparing two takes long, and they are keys of caches.
        shared = functools.cache(Keys)
        self.requiring_grad = functools.cache(lambda *phases: shared(self._requiring_grad(*phases)))
        self.optimized = functools.cache(lambda *phases: shared(self._optimized(*phases)))

    def _requiring_grad(self, *phases: Trainability) -> Keys:
        """What requires grad once these phases have been applied, in turn."""
        if not phases:
            return frozenset().union(*(own.requiring_grad() for own in self.parameters.values()))
        before = self.requiring_grad(*phases[:-1])
        if not phases[-1]:
            return before
        learns = rules.trainability(self.parameters, dict(phases[-1]))
        return before.difference(learns) | {key for key, value in learns.items() if value}

    def _optimized(self, *phases: Trainability) -> Keys:
        """What has learnt in any of them. Freezing it later frees no gradient and no state.

        `requires_grad` is on by default, so it counts only in a component that a state spoke of.
        """
        if not phases:
            return frozenset()
        before = self.optimized(*phases[:-1])
        if not phases[-1]:
            return before
        spoken_of = {name for phase in phases for name, _ in phase} & self.parameters.keys()
        keys = frozenset().union(*(self.parameters[name].keys for name in spoken_of))
        return before | (keys & self.requiring_grad(*phases))


def _group_by_holders(components: Mapping[str, ComponentWeights]) -> list[SharedWeights]:
    holders: dict[Key, dict[str, None]] = {}
    for name, component in components.items():
        for weight in component.weights:
            holders.setdefault(_memory_of(weight), {})[name] = None
    groups: dict[tuple[tuple[str, ...], str], dict[Key, Weight]] = {}
    for name, component in components.items():
        for weight in component.weights:
            names = tuple(holders[_memory_of(weight)])
            place = weight.row.live.place if weight.row.live else Place.HOST
            counted = weight if name == names[0] else weight._replace(nbytes=0)
            groups.setdefault((names, place), {}).setdefault(weight.key, counted)
    return [SharedWeights(*key, WeightSet(weights.values())) for key, weights in groups.items()]


def _memory_of(weight: Weight) -> Key:
    return weight.row.live.memory if weight.row.live else weight.key


def trainability_of(states: Mapping[str, State]) -> Trainability:
    return tuple(
        (name, State(trainable=state.trainable, requires_grad=state.requires_grad))
        for name, state in states.items()
        if state.sets_trainability
    )


@functools.lru_cache(maxsize=16)
def weigh(
    roles: Roles,
    parameters: tuple[tuple[str, TableParameters], ...],
    dtypes: tuple[tuple[str, str], ...],
    phases: frozenset[Trainability],
    ranks: tuple[tuple[str, int], ...],
) -> ModelWeights:
    """A search weighs the same model hundreds of times, so each mapping comes as its items."""
    return ModelWeights(roles, dict(parameters), dict(dtypes), phases, dict(ranks))
