"""How well a layout gives the weights of a model."""

from __future__ import annotations

from typing import Any, NamedTuple

from placement.plan.parameters import original_name
from placement.runtime.libraries import wrappers
from placement.runtime.libraries.checkpoint_keys import current_keys
from placement.runtime.libraries.single_file.parts import is_extra
from placement.runtime.libraries.single_file.views import Layout


class Score(NamedTuple):
    """The higher the better, in this order."""

    fitting: int
    """Required weights that are there in the right shape."""
    named: int
    """Required weights that are there in any shape."""
    optional: int
    minus_unused: int


class Coverage:
    """Judges layouts against a model that has no adapters and is not quantised."""

    def __init__(self, model: Any, optional_parts: tuple[str, ...]) -> None:
        self._model = model
        self._optional = tuple(f"{part}." for part in optional_parts)
        state = model.state_dict(keep_vars=True)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        # Tied weights are saved under any one of their names.
        self._ids = {name: id(tensor) for name, tensor in state.items()}

    def score(self, layout: Layout) -> Score:
        fitting, named, optional, used = set(), set(), set(), set()
        for name, key in self._keys(layout).items():
            used.add(key)
            if name.startswith(self._optional):
                optional.add(self._ids[name])
                continue
            named.add(self._ids[name])
            if layout[key].shape == self.shapes[name]:
                fitting.add(self._ids[name])
        return Score(len(fitting), len(named), len(optional), len(used) - len(layout))

    def sources(self, layout: Layout) -> set[str]:
        """The keys of the file that give weights of the model."""
        return {view.key for key in self._keys(layout).values() for view in layout[key].views}

    def reshaped(self, layout: Layout) -> Layout:
        """GGUF drops dimensions of size one, and a 1x1 convolution is a linear layer."""
        layout = dict(layout)
        for name, key in self._keys(layout).items():
            if _squeezed(layout[key].shape) == _squeezed(self.shapes[name]):
                layout[key] = layout[key]._replace(shape=self.shapes[name])
        return layout

    def _keys(self, layout: Layout) -> dict[str, str]:
        """The layout's name for each weight of the model that it has."""
        keys = [key for key in layout if not is_extra(key)]
        found = {}
        for name, key in (current_keys(self._model, keys) | {key: key for key in keys}).items():
            name = original_name(wrappers.original_name(name))
            if name in self.shapes:
                found[name] = key
        return found


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
