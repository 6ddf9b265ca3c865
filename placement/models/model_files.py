"""Which shipped family a checkpoint is of, and a table as a checkpoint stores it."""

from __future__ import annotations

import bisect
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from placement.checkpoints import contents, packings
from placement.checkpoints.contents import Contents, Signature, row_length, signature_of
from placement.checkpoints.headers import StoredTensor
from placement.errors import PlanError, StateError
from placement.models.families import Family, find_family, shipped_families, shipped_table
from placement.models.table import BUFFER, DENOISER, Row, Stored, Table
from placement.units import DTYPE_BYTES, DTYPE_NAMES

_ALL = 0.98
"""Files of one model differ by less than the rest, as in a guidance embedder or a projection."""
_MOST_SURPLUS = 1.3
"""A denoiser's part of a file has little else, unless it is a larger model of the same width."""
_ITEMSIZES = {DTYPE_NAMES[dtype]: size for dtype, size in DTYPE_BYTES.items()}


class ModelFile(NamedTuple):
    """What a checkpoint that is given as the model turns out to be."""

    family: Family
    components: list[str]
    """Those that it holds. One expert's file passes for either."""
    alike: list[str]
    """The other families whose denoisers have the very same shapes."""


def contents_of(path: Path) -> Contents | None:
    """`None` for a pickle. Anything wrong with the file is a `PlanError`."""
    try:
        weights = contents.read_weights(path)
    except StateError as error:
        raise PlanError(str(error)) from None
    return None if weights is None else Contents(weights)


def identify(file: str, likely: str | None = None) -> ModelFile:
    """The shipped family whose denoiser a checkpoint holds. `likely` names one that wins a tie."""
    path = Path(os.path.expanduser(file))
    way_out = "Name the model in `model`, and give this file under `files`."
    held = contents_of(path)
    if held is None:
        raise PlanError(f"{path}: is a pickle, which has no header to tell its model by. {way_out}")
    nearest = families_in(held)
    if not nearest:
        raise PlanError(f"{path}: holds the denoiser of no shipped architecture. {way_out}")
    hinted = find_family(likely) if likely else None
    family = hinted if hinted and hinted.name in nearest else shipped_families()[nearest[0]]
    return ModelFile(family, components_in(family, held), [] if family is hinted else nearest[1:])


def families_in(held: Contents) -> list[str]:
    """The shipped families whose denoiser comes nearest to the one that a checkpoint holds."""
    distances = {}
    for name, family in shipped_families().items():
        if (found := _distance_from(family, held)) is not None:
            distances[name] = found
    return [name for name in distances if distances[name] == min(distances.values())]


def components_in(family: Family, held: Contents) -> list[str]:
    """The denoiser comes first, and each other component must be in what is left."""
    tables, left, found = _tables_of(family), held.signature, set()
    for table in dict.fromkeys([denoiser_of(family), *tables.values()]):
        wanted = signature(table)
        if (wanted & left).total() >= contents.MOST * wanted.total():
            found.add(table)
            left = left - wanted
    return [name for name, table in tables.items() if table in found]


def denoiser_of(family: Family) -> Table:
    return shipped_table(family.components.get("unet") or family.components["transformer"])


def _tables_of(family: Family) -> dict[str, Table]:
    return {name: shipped_table(key) for name, key in family.in_pipeline.items()}


def _distance_from(family: Family, held: Contents) -> int | None:
    """How far the file is from its denoiser, if it holds that and nothing from elsewhere."""
    wanted = signature(denoiser_of(family))
    if (wanted & held.signature).total() < _ALL * wanted.total():
        return None
    known = signature_of(row.shape for table in _tables_of(family).values() for row in table.rows)
    if (known & held.signature).total() < _ALL * held.signature.total():
        return None
    return contents.distance(wanted, signature_of(t.shape for t in held.part_like(wanted)))


@functools.lru_cache(maxsize=64)
def signature(table: Table) -> Signature:
    return signature_of(row.shape for row in table.rows if row.kind != BUFFER)


def as_stored(table: Table, held: Contents, keeps_dtypes: bool) -> Table | None:
    """The table with how the checkpoint stores each row, or `None` if it is not of this model.

    With `keeps_dtypes`, a weight that no plan casts counts in the dtype of the file.
    """
    part = held.part_like(signature(table))
    surplus = sum(tensor.numel for tensor in part) / max(sum(row.numel for row in table.rows), 1)
    if not part or (table.geometry.kind == DENOISER and surplus > _MOST_SURPLUS):
        return None
    weights = [row for row in table.rows if row.kind != BUFFER]
    stored = _paired(weights, part)
    usual = packings.usual_dtype({str(n): (t.dtype, t.shape) for n, t in enumerate(part)})
    is_mixed = any(packings.is_packed(tensor.dtype) for tensor in part)
    rows = []
    for row in table.rows:
        own = stored.get(row.name)
        if keeps_dtypes and not row.kept:
            dtype = usual if is_mixed or own is None else own.dtype
            row = row._replace(itemsize=_ITEMSIZES.get(dtype, row.itemsize))
        rows.append(row._replace(stored=own))
    return attrs.evolve(table, rows=rows)


def _paired(rows: Sequence[Row], tensors: Sequence[StoredTensor]) -> dict[str, Stored]:
    """Pair rows with tensors: those of a shape that both have equally often, and then the rest.

    The totals come out right, and a block's nearly. Quantisers spare what is outside the blocks.
    """
    rows = sorted(rows, key=lambda row: (row.block >= 0, contents.in_natural_order(row.name)))
    tensors = sorted(tensors, key=lambda tensor: packings.is_packed(tensor.dtype))
    found: dict[str, Stored] = {}
    left_rows: list[Row] = []
    left_tensors: list[StoredTensor] = []
    for own_rows, own_tensors in _grouped(rows, tensors, lambda shape: shape):
        if len(own_rows) == len(own_tensors):
            found |= _cut(own_rows, own_tensors)
        else:
            left_rows += own_rows
            left_tensors += own_tensors
    left_rows.sort(key=lambda row: row.block)
    left_tensors.sort(key=lambda tensor: packings.is_packed(tensor.dtype))
    for own_rows, own_tensors in _grouped(left_rows, left_tensors, row_length):
        found |= _cut(own_rows, own_tensors)
    return found


def _grouped(
    rows: Iterable[Row], tensors: Iterable[StoredTensor], key: Callable[[tuple[int, ...]], Hashable]
) -> Iterable[tuple[list[Row], list[StoredTensor]]]:
    groups: dict[Hashable, tuple[list[Row], list[StoredTensor]]] = defaultdict(lambda: ([], []))
    for row in rows:
        groups[key(row.shape)][0].append(row)
    for tensor in tensors:
        groups[key(tensor.shape)][1].append(tensor)
    return groups.values()


def _cut(rows: Sequence[Row], tensors: Sequence[StoredTensor]) -> dict[str, Stored]:
    """Lay both end to end. Each row is stored as the tensor that its middle falls in."""
    ends = list(itertools.accumulate(tensor.numel for tensor in tensors))
    found, start = {}, 0
    for row in rows:
        index = bisect.bisect(ends, start + row.numel // 2)
        if index < len(tensors):
            tensor = tensors[index]
            found[row.name] = Stored(tensor.dtype, row.numel * tensor.nbytes // tensor.numel)
        start += row.numel
    return found
