"""`Plan`, which users hold. The rest of the package works with the `PlanConfig` inside it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from placement.formats import output
from placement.formats.position import Position
from placement.plan import sources
from placement.plan.config import PlanConfig
from placement.plan.parallel import check_parallel
from placement.plan.rules import Flags
from placement.plan.sources import Document
from placement.plan.state import Workload
from placement.plan.values import Text


@attrs.frozen(eq=False, repr=False)
class Plan:
    """Immutable data about a run. Build one with `from_flags`, `load` or `from_dict`."""

    _config: PlanConfig = attrs.field(factory=lambda: PlanConfig.of(Document()))

    def __attrs_post_init__(self) -> None:
        check_parallel(self._config)

    @classmethod
    def from_flags(cls, device: Any = "auto", **flags: bool) -> Plan:
        """The seven standard phases for these training flags.

        Args:
            device: The device that `accelerator` stands for. "auto" is whichever GPU there is.
            **flags: What is trained and cached, such as `train_unet=True`.

        Raises:
            PlanError: A flag or the device is unknown, or two flags contradict each other.
        """
        return cls.from_dict({"device": device, "flags": flags})

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str], **overrides: Any) -> Plan:
        """Read a preset or another trainer's job.

        Args:
            name_or_path: A shipped preset's name, a preset file or a job file.
            **overrides: Top-level keys of a preset, which are laid over the file's.

        Raises:
            PlanError: The file cannot be read, or a setting is wrong. The message gives its line.
        """
        name = Text().parse(name_or_path, Position() / "name_or_path")
        document = sources.load(sources.locate(name), model=overrides.get("model"))
        return cls(PlanConfig.of(sources.layer(document, overrides, {})))

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any]) -> Plan:
        """Build a plan from plain data.

        Args:
            mapping: Data in the shape of a preset file. It may have `extends`.

        Raises:
            PlanError: A key or a value is wrong.
        """
        return cls(PlanConfig.from_dict(mapping))

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON-safe data, with `extends` resolved."""
        return self._config.document.to_dict()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a preset file. One that is there is replaced only once the new one is complete.

        Args:
            path: The file is JSON if its name ends in `.json`, and else YAML.

        Raises:
            PlanError: It would change a file that this plan was read from, or a model's config.
            OSError: The file could not be written.
        """
        file = Path(path).expanduser()
        if file.suffix.lower() == ".json":
            text = json.dumps(self.to_dict(), indent=2) + "\n"
        else:
            text = output.to_yaml(self.to_dict())
        if os.path.isfile(file) and _holds(file, text):
            return  # As when a resumed run saves the plan that it loaded.
        output.refuse_input(file, self._config.inputs())
        output.write_file(file, text)

    @property
    def description(self) -> str | None:
        """One line about the run."""
        return self._config.description

    @property
    def model(self) -> str | None:
        """A shipped architecture, a checkpoint, a diffusers folder or a hub id."""
        return self._config.model

    @property
    def files(self) -> Mapping[str, str]:
        """The checkpoints that replace the model's own weights, by a component's name or role."""
        return self._config.files

    @property
    def device(self) -> str:
        """The device that `accelerator` stands for."""
        return self._config.device

    @property
    def parallel(self) -> str | None:
        """How several ranks train: "replicate", "shard" or "auto". `fit` replaces the last."""
        return self._config.parallel and self._config.parallel.value

    @property
    def flags(self) -> Flags:
        """What is trained and cached."""
        return self._config.flags

    @property
    def dtypes(self) -> Mapping[str, str]:
        """The casts, by `frozen`, `trainable`, or a component's name or role."""
        return self._config.dtypes

    @property
    def workload(self) -> Workload:
        """The run's sizes and settings. One that the plan leaves out is `None`."""
        return self._config.workload

    @property
    def phases(self) -> tuple[str, ...]:
        """The names of the phases, the standard ones first."""
        return self._config.phases

    def __eq__(self, other: object) -> bool:
        return self.to_dict() == other.to_dict() if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(json.dumps(self.to_dict(), sort_keys=True))

    def __repr__(self) -> str:
        return f"Plan.from_dict({self.to_dict()!r})"


def config_of(plan: Plan) -> PlanConfig:
    return plan._config


def _holds(file: Path, text: str) -> bool:
    with file.open(encoding="utf-8", errors="replace") as stream:
        return stream.read(len(text) + 1) == text
