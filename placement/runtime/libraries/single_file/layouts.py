"""Finding the layout in which a single file holds a model's weights."""

from __future__ import annotations

import copy
import functools
from typing import Any, NamedTuple

import torch
from torch import nn

from placement.errors import StateError, first_line
from placement.log import logger
from placement.runtime.libraries import huggingface, peft, wrappers
from placement.runtime.libraries.single_file import (
    diffusers_models,
    llama_cpp,
    parts,
    text_encoders,
)
from placement.runtime.libraries.single_file.coverage import Coverage, Score
from placement.runtime.libraries.single_file.parts import Part, Shapes
from placement.runtime.libraries.single_file.tracing import NotAViewError
from placement.runtime.libraries.single_file.views import Arranged, Converter, Layout, add, whole


class _Candidate(NamedTuple):
    """One part of a file, as one converter reads it."""

    part: Part
    layout: Layout
    score: Score


class Layouts:
    """The ways in which a file may name and lay out the weights of one model.

    It keeps no reference to the model, whose names and shapes adapters and quantisation change.
    Layouts are judged against a twin that has no memory.
    """

    optional_parts: tuple[str, ...]
    """The modules that encoders' files often lack, and that text alone never calls."""

    def __init__(self, model: Any) -> None:
        self._class, self._config = type(model), model.config
        self._is_transformers = huggingface.is_transformers(model)
        self.optional_parts = text_encoders.vision_parts(model) if self._is_transformers else ()

    @classmethod
    def of(cls, root: nn.Module) -> Layouts | None:
        """`None` if it is no model of diffusers or transformers."""
        model = peft.base_model(wrappers.unwrapped(root))
        bases = {base.__name__ for base in type(model).__mro__}
        is_known = huggingface.is_transformers(model) or {"ModelMixin", "ConfigMixin"} <= bases
        return cls(model) if is_known and hasattr(model, "config") else None

    def arrange(
        self, shapes: Shapes, gguf_architecture: str | None = None
    ) -> dict[str, Arranged] | None:
        """A file's tensors under the names that the model's library accepts.

        Other components are left out. A tensor of this one that nothing takes keeps its name,
        without the component's prefix.

        Args:
            shapes: The shape of each tensor in the file.
            gguf_architecture: The file's `general.architecture`, if it is a GGUF file.

        Returns:
            The best layout, even if it is incomplete. `None` if the keys are best as they are.

        Raises:
            StateError: Two parts of the file fit equally well, or converting it takes arithmetic.
        """
        if self._twin is None:
            return None
        candidates = self._candidates(shapes, gguf_architecture)
        if not candidates:
            return None
        best = max(candidates, key=lambda candidate: candidate.score)
        self._refuse_a_rival(best, candidates)
        layout = self._coverage.reshaped(best.layout)
        if self._is_transformers:
            layout = text_encoders.with_identity_projection(self._twin, layout)
        outside = parts.adapters_outside(shapes, best.part, self._coverage.shapes)
        for name, weight in [*best.part.extras.items(), *outside.items()]:
            add(layout, name, weight)
        as_stored = {key: whole(key, shape) for key, shape in shapes.items()}
        return layout if self._coverage.score(layout) > self._coverage.score(as_stored) else None

    @functools.cached_property
    def _twin(self) -> Any:
        """`None` for a subclass that its config alone does not build."""
        try:
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                if self._is_transformers:
                    return self._class(copy.deepcopy(self._config))
                return self._class.from_config(dict(self._config))
        except Exception as error:
            logger.debug("%s has no twin: %s", self._class.__name__, first_line(error))
            return None

    @functools.cached_property
    def _coverage(self) -> Coverage:
        return Coverage(self._twin, self.optional_parts)

    def _converters(self, architecture: str | None) -> list[Converter]:
        """The library's own names come first, so that they win a tie."""
        if not self._is_transformers:
            return [dict, *diffusers_models.converters(self._twin)]
        of_gguf = llama_cpp.converters(self._twin, architecture)
        return [dict, *text_encoders.converters(self._twin), *of_gguf]

    def _parts(self, shapes: Shapes) -> list[Part]:
        found = list(parts.likely_parts(shapes, self._coverage.shapes))
        if pattern := diffusers_models.scattered_keys(self._twin):
            found.append(parts.scattered_part(shapes, pattern))
        return found

    def _candidates(self, shapes: Shapes, architecture: str | None) -> list[_Candidate]:
        converters = self._converters(architecture)
        candidates, arithmetic = [], None
        for part in self._parts(shapes):
            for convert in converters:
                try:
                    layout = convert(part.weights)
                except NotAViewError as error:
                    arithmetic = str(error)
                    continue
                except Exception:  # A converter fails in any way on keys that are not for it.
                    continue
                score = self._coverage.score(layout)
                score = score._replace(minus_unused=score.minus_unused - len(part.extras))
                if score.fitting or 2 * score.named > len(self._coverage.shapes):
                    candidates.append(_Candidate(part, layout, score))
        if arithmetic and not candidates:
            raise StateError(
                f"diffusers converts such a file for a {self._class.__name__} with {arithmetic!r}, "
                "so its weights cannot be read where they lie. Load it with `from_single_file`, "
                "and give the folder that `save_pretrained` writes."
            )
        return candidates

    def _refuse_a_rival(self, best: _Candidate, candidates: list[_Candidate]) -> None:
        if 2 * best.score.fitting < best.score.named:  # Both are refused for their shapes.
            return
        sources = self._coverage.sources(best.layout)
        for other in candidates:
            if other.score == best.score and sources.isdisjoint(
                self._coverage.sources(other.layout)
            ):
                first, second = sorted(f"{c.part.prefix}*" for c in (best, other))
                raise StateError(
                    f"{first!r} and {second!r} fit a {self._class.__name__} equally well. "
                    "Give a file that holds only one of them."
                )
