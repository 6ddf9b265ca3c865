"""A table's rows, as the rules of `plan/parameters.py` see them."""

from __future__ import annotations

import enum
import functools
import itertools

import attrs

from placement.models import lora
from placement.models.adapters import Adapter
from placement.models.table import (
    ADAPTER,
    BUFFER,
    CONVOLUTION,
    INACTIVE_ADAPTER,
    LINEAR,
    TOKENS,
    Row,
    Table,
)
from placement.plan.parameters import Key
from placement.plan.quantization import quantized_bytes

# Only live tensors can be shared. Every other row gets a key of its own, which no id can equal.
_fresh_keys = itertools.count(-1, -1)
_CAPTION_BLOCKS = "text_fusion."
"""Krea 2 has these ahead of its main ones."""


class Fp8Layout(enum.Enum):
    """Which weights of a quantised component are in fp8, and with which scales."""

    ROWS = enum.auto()
    """Linear layers, with a scale for each row, as torchao and optimum-quanto have them."""
    CAST = enum.auto()
    """Convolutions too, with no scale."""
    GROUPS = enum.auto()
    """Only the main blocks' linear layers, with a 16-bit scale for every 64 values."""


@attrs.frozen(kw_only=True)
class WeightSettings:
    """What the workload says that the trainer does to a component before the first phase."""

    lora: tuple[str, ...] = ()
    rank: int = 1
    adapter: Adapter | None = None
    """It takes the place of the LoRA."""
    quantize: str | None = None
    fp8_layout: Fp8Layout = Fp8Layout.ROWS
    adds_language_head: bool = False
    """Whether it has a further linear layer, of the shape of its token table."""

    def quantizes(self, row: Row) -> bool:
        if self.quantize is None:
            return False
        if self.fp8_layout is Fp8Layout.CAST:
            return row.kind in (LINEAR, CONVOLUTION)
        is_outside = row.block < 0 or row.name.startswith(_CAPTION_BLOCKS)
        is_spared = self.fp8_layout is Fp8Layout.GROUPS and is_outside
        return row.is_quantized_by(self.quantize) and not is_spared

    def quantized_bytes(self, method: str, row: Row) -> int:
        if self.fp8_layout is Fp8Layout.ROWS:
            return quantized_bytes(method, row.shape)
        scales = 2 * row.numel // 64 if self.fp8_layout is Fp8Layout.GROUPS else 0
        return row.numel + scales


class TableParameters:
    """One component's parameters once `settings` are carried out. Nothing here changes after that.

    A prepared table is taken as it is, and its settings are empty.
    """

    def __init__(self, table: Table, settings: WeightSettings) -> None:
        self.table = table
        self.settings = settings
        rows = table.rows
        if settings.lora and settings.adapter:
            rows = [*rows, *settings.adapter.rows(rows)]
        elif settings.lora:
            rows = lora.with_lora(rows, settings.lora, settings.rank)
        if settings.adds_language_head:
            tables = [row for row in rows if row.kind == TOKENS]
            rows = [
                *rows,
                *(row._replace(name="lm_head.weight", kind=LINEAR, aliases=()) for row in tables),
            ]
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
        return bool(row.live and row.live.quantized) or self.settings.quantizes(row)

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
