"""A table's rows, as the rules of `plan/parameters.py` see them."""

from __future__ import annotations

import functools
import itertools

import attrs

from placement.models import lora
from placement.models.table import ADAPTER, BUFFER, INACTIVE_ADAPTER, TOKENS, Row, Table
from placement.plan.parameters import Key

# Only live tensors can be shared. Every other row gets a key of its own, which no id can equal.
_fresh_keys = itertools.count(-1, -1)


@attrs.frozen(kw_only=True)
class WeightSettings:
    """What the workload says that the trainer does to a component before the first phase."""

    lora: tuple[str, ...] = ()
    rank: int = 1
    quantize: str | None = None


class TableParameters:
    """One component's parameters once `settings` are carried out. Nothing here changes after that.

    A prepared table is taken as it is, and its settings are empty.
    """

    def __init__(self, table: Table, settings: WeightSettings) -> None:
        self.table = table
        self.settings = settings
        rows = table.rows
        if settings.lora:
            rows = lora.with_lora(rows, settings.lora, settings.rank)
        self.rows: dict[Key, Row] = {
            row.live.key if row.live else next(_fresh_keys): row for row in rows
        }
        """The buffers are here too."""
        own = {key: row for key, row in self.rows.items() if row.kind != BUFFER}
        self.keys = frozenset(own)
        self.names = {key: (row.name, *row.aliases) for key, row in own.items()}
        self.visible = {key for key, row in own.items() if row.live is None or row.live.visible}
        self.adapters = {
            key: row.kind == ADAPTER
            for key, row in own.items()
            if row.kind in (ADAPTER, INACTIVE_ADAPTER)
        }
        self.adapter_biases = {k for k, row in own.items() if row.live and row.live.is_adapter_bias}
        self.token_tables = {key for key, row in own.items() if row.kind == TOKENS}
        self.quantized = {key for key, row in own.items() if self._is_quantized(row)}
        self.castable = frozenset() if table.is_prepared else self.keys - self.quantized
        self.kept_in_fp32 = {key for key, row in own.items() if row.kept}
        self.kept_from_fp16 = {key for key, row in own.items() if row.kept_from_fp16}

    def _is_quantized(self, row: Row) -> bool:
        if row.live and row.live.quantized:
            return True
        method = self.settings.quantize
        return method is not None and row.is_quantized_by(method)

    def requiring_grad(self) -> set[Key]:
        """What requires grad before any state is applied. PEFT leaves just its adapters so."""
        if self.table.is_prepared:
            return {key for key, row in self.rows.items() if row.live and row.live.requires_grad}
        return set(self.adapters)

    @functools.cached_property
    def lora_targets(self) -> tuple[str, ...]:
        """The targets of the LoRA that it has, under which a trace of it may be stored."""
        if ADAPTER not in {row.kind for row in self.rows.values()}:
            return ()
        return lora.usual_spelling(self.table.rows, self.table.lora or self.settings.lora)


@functools.lru_cache(maxsize=64)
def parameters_of(component: str, table: Table, settings: WeightSettings) -> TableParameters:
    """Two components with the same table have different parameters, so the name is in the key."""
    return TableParameters(table, settings)
