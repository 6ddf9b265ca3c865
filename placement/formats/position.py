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

    @property
    def origin(self) -> str:
        """Where this key was written, or else the nearest one around it. It may be empty."""
        around = (self.path[:length] for length in range(len(self.path), -1, -1))
        return next(filter(None, map(self.origins.get, around)), "")

    def error(self, message: str) -> PlanError:
        return PlanError(f"{self.origin}: {message}" if self.origin else message)
