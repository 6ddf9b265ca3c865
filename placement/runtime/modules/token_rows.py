"""The rows of token embeddings that may change."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from placement.errors import PlanError, quote, unknown
from placement.runtime.libraries import huggingface, wrappers
from placement.runtime.modules.components import Components, modules_in


class TokenIds:
    """The `token_ids` argument, checked. The tables are looked up anew, as they may be resized."""

    def __init__(self, given: Mapping[str, Any] | None, components: Components) -> None:
        self._components = components
        self._ids: dict[str, list[int]] = {}
        if not isinstance(given or {}, Mapping):
            raise PlanError("token_ids must be a mapping, such as {'text_encoder': [49408]}.")
        for key, ids in (given or {}).items():
            if components.roles.is_stranger(key, components):
                raise PlanError(unknown("component", key, components, " in token_ids"))
            try:
                self._ids[key] = sorted({operator.index(row) for row in ids})
            except TypeError:
                self._ids[key] = []
            if not self._ids[key] or self._ids[key][0] < 0:
                raise PlanError(f"token_ids[{key!r}] must list row numbers, not {quote(ids)}.")

    def rows(self, name: str) -> list[tuple[Any, list[int]]]:
        """Each embedding layer of a component, with its rows."""
        ids = self._components.roles.lookup(self._ids, name)
        if ids is None:
            return []
        roots = map(wrappers.unwrapped, modules_in(self._components[name]))
        layers = [huggingface.token_embedding(root) for root in roots]
        return [(layer, ids) for layer in layers if layer is not None]

    def all_rows(self) -> list[tuple[Any, list[int]]]:
        return [pair for name in self._components for pair in self.rows(name)] if self._ids else []

    def require(self, name: str) -> None:
        """Refuse the `embedding` selector unless its rows are given and exist."""
        if self._components.roles.lookup(self._ids, name) is None:
            raise PlanError(
                f"the embeddings of {name!r} learn, but no rows are given. Pass "
                f"token_ids={{{name!r}: [...]}} to the Placer."
            )
        for layer, ids in self.rows(name):
            weight = layer.weight
            if weight.numel() and ids[-1] >= len(weight):
                raise PlanError(
                    f"token id {ids[-1]} is past the {len(weight)} rows of {name!r}. Call "
                    "resize_token_embeddings first."
                )
