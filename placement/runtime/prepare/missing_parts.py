"""The vision tower that an encoder's single file often lacks, and that text alone never needs."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn

from placement.errors import StateError
from placement.runtime.loading.recipes import KeyMatcher, WeightSource
from placement.runtime.modules.inventory import scan


class _MissingError(StateError, AttributeError):
    """`hasattr` takes it for a no."""


class MissingPart(nn.Module):
    """Stands for a module that the checkpoint has no weights for, and refuses its use."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self._message = message

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise StateError(self._message)

    def __getattr__(self, name: str) -> Any:
        """A model asks its tower for a dtype or a size before it calls it."""
        if name.startswith("_"):
            raise AttributeError(name)
        raise _MissingError(self._message)


def drop_missing_parts(model: nn.Module, source: WeightSource) -> None:
    """Take out of an empty model each optional part of which the checkpoint has nothing."""
    if not (source.layouts and source.layouts.optional_parts):
        return
    checkpoint, component = source.open(is_first_load=True), scan(source.name, [model])
    keys = KeyMatcher(component, checkpoint)
    found = [component.path(ref) for ref in component.parameters if keys.find(ref)]
    for part in source.layouts.optional_parts:
        if not any(path.startswith(f"{part}.") for path in found):
            message = (
                f"{checkpoint.label} has no weights for {part!r}, so {source.name!r} cannot look "
                "at images. Give a checkpoint of the whole encoder."
            )
            model.set_submodule(part, MissingPart(message))
