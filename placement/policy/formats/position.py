"""Where each setting was written, so that an error can point at it."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from placement.errors import PlanError

KeyPath = tuple[str | int, ...]
Origins = Mapping[KeyPath, str]


@attrs.frozen
class Position:
    """A position in a document. `origins` maps key paths to labels such as `run.yaml:7`."""

    origins: Origins = attrs.field(factory=dict)
    path: KeyPath = ()

    def __truediv__(self, key: str | int) -> Position:
        return Position(self.origins, (*self.path, key))

    @property
    def name(self) -> str:
        return repr(".".join(map(str, self.path))) if self.path else "a preset"

    def error(self, message: str) -> PlanError:
        for length in range(len(self.path), -1, -1):
            if origin := self.origins.get(self.path[:length]):
                return PlanError(f"{origin}: {message}")
        return PlanError(message)
