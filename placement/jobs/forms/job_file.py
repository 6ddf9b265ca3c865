"""A job together with the form that it came in, and the cards that it is launched on."""

from __future__ import annotations

from pathlib import Path
from typing import Self, cast

import attrs

from placement.jobs.forms import cards
from placement.jobs.forms.form import Form
from placement.jobs.job import Job
from placement.jobs.settings import Edits


@attrs.define
class JobFile(Job):
    """One reading of a job, which adds what its form tells to what its trainer's reader finds."""

    form: Form = attrs.field(kw_only=True)
    processes_given: bool = attrs.field(default=False, kw_only=True)
    """Whether the user says how many processes there are, over what any file says."""
    named_files: dict[str, Path] = attrs.field(factory=dict, init=False)
    """The file that each of these settings led to."""
    _on_cards: list[str] = attrs.field(factory=list, init=False)

    def read(self) -> Self:
        processes, self._on_cards = cards.read(self, self.form.launch, self.processes_given)
        super().read()
        if processes:
            self._run_as(processes)
        self.inputs += [path.resolve() for path in self.form.inputs]
        self.assumed += self.form.assumed
        self.settings.used[:] = map(self.form.own_name, self.settings.used)
        return self

    def _run_as(self, processes: int) -> None:
        optimizer = self.data.get("phases", {}).get("train", {}).get("optimizer", {})
        if optimizer.get("step_in_backward"):
            self.cannot_size(f"a step in backward is not sized for {processes} cards")
            self._on_cards = []
        else:
            self.put("workload.processes", processes)

    def again(self, edits: Edits) -> JobFile:
        return cast(JobFile, super().again(edits))

    @property
    def notes(self) -> tuple[str, ...]:
        return (*super().notes, *self._on_cards)

    def find_file(self, key: str, default: str = "") -> Path | None:
        if path := super().find_file(key, default):
            self.named_files[key] = path
        return path
