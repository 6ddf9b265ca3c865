"""A trainer's job, and the plan data that a reader builds up from it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from placement.checkpoints.weight_names import is_checkpoint
from placement.errors import PlanError, quote
from placement.estimate.habits import Habits, Network, Swapping, Unpacker
from placement.formats import files
from placement.formats.position import KeyPath, Origins, Position
from placement.jobs import checkpoints, models
from placement.jobs.caching import CachingFlag
from placement.jobs.checkpoints import Checkpoint, Storage
from placement.jobs.models import ModelFacts
from placement.jobs.optimizers import nearest_optimizer
from placement.jobs.settings import Edits, Settings
from placement.models.adapters import LORA, Adapter
from placement.plan import sources
from placement.plan.sources import Document
from placement.plan.state import Place
from placement.search.levers import Change, Lever, Price

ASSUMED_FRAMES = 81
"""For clips whose length a job does not give."""

ASSUMED_TOKENS = 256
"""For captions that a trainer does not pad. That is a paragraph of some 190 words."""

_ANY_TRAINER = Habits(
    phases={"unload": None},
    keeps_host_copies=False,
    ranks_share_ram=True,
    rounds_stochastically=False,
    learners_visit=False,
    caches_first=True,
    keeps_gradients=False,
)
_STAND_IN_RANK = 4
_SAMPLING = ("sample", "denoise", "decode")


@attrs.frozen
class Trainer:
    """How to tell one trainer's file, and how to read it."""

    name: str
    claims: Callable[[Settings], bool]
    read: Callable[[Job], None]
    select: Callable[[Settings], Settings] = lambda whole: whole
    """From the whole file to the settings that `read` is given."""


@attrs.define
class Job:
    """One reading of a job. A reader chooses the model first, since the rest needs its facts."""

    trainer: Trainer
    path: Path
    settings: Settings
    look_up: models.LookUp
    given_model: str | None = None
    """What the user says the model is, over what the file says."""
    facts: ModelFacts = attrs.field(factory=ModelFacts)
    warnings: tuple[str, ...] = ()
    """What is amiss in the file, though it could be read."""
    habits: Habits = attrs.field(default=_ANY_TRAINER, init=False)
    data: dict[str, Any] = attrs.field(factory=dict, init=False)
    origins: dict[KeyPath, str] = attrs.field(factory=dict, init=False)
    assumed: list[str] = attrs.field(factory=list, init=False)
    unaccounted: list[str] = attrs.field(factory=list, init=False)
    levers: list[Lever] = attrs.field(factory=list, init=False)
    caching_flags: list[CachingFlag] = attrs.field(factory=list, init=False)
    mistakes: list[str] = attrs.field(factory=list, init=False)
    """What the reader finds that the trainer will stop at, though the job can be sized."""
    inputs: list[Path] = attrs.field(factory=list, init=False)
    """Its own file, and those that its settings led to."""
    checkpoints: dict[str, Checkpoint] = attrs.field(factory=dict, init=False)
    """What each of the settings that name weights led to."""
    weights: Checkpoint = attrs.field(factory=Checkpoint, init=False)
    """The denoiser's."""
    files: dict[str, Checkpoint] = attrs.field(factory=dict, init=False)
    """By component, the checkpoint that has a setting of its own."""
    _other_files: dict[Path, Settings] = attrs.field(factory=dict, init=False)

    def read(self) -> Job:
        self.inputs.append(self.path.resolve())
        self.origins[()] = self.settings.at.origins[()]
        self.put("description", f"{self.trainer.name}: {self.path.name}")
        self.trainer.read(self)
        return self

    def again(self, edits: Edits) -> Job:
        """The job as it would be with these edits in its file."""
        settings = attrs.evolve(self.settings, edits=edits)
        return attrs.evolve(self, settings=settings).read()

    def document(self) -> Document:
        """The plan by which its own trainer is sized."""
        paths = [each.path for each in (self.weights, *self.checkpoints.values()) if each.path]
        start = Document(notes=self.notes, inputs=(*self.inputs, *paths))
        return sources.layer(start, self.data, self.origins, self.path.parent)

    def document_for_placer(self) -> Document:
        """The same with its checkpoints under `files`, since a Placer loads them in its own way."""
        held = checkpoints.components_in(self.weights, self.data["model"])
        paths = {}
        for name, checkpoint in (dict.fromkeys(held, self.weights) | self.files).items():
            if checkpoint.storage(self.facts.table(name)):
                paths[name] = str(checkpoint.path)
        origins: Origins = {(): self.origins[()]}
        return sources.layer(self.document(), {"files": paths} if paths else {}, origins)

    @property
    def notes(self) -> tuple[str, ...]:
        sources: dict[object, Settings] = {"the job file": self.settings}
        sources.update(self._other_files.items())
        used = {label: ", ".join(dict.fromkeys(s.used)) for label, s in sources.items()}
        return (
            *(f"From {label}: {keys}." for label, keys in used.items() if keys),
            *(f"Assumed: {text}." for text in dict.fromkeys(self.assumed)),
            *(f"Not accounted for: {text}." for text in dict.fromkeys(self.unaccounted)),
            *(f"Mend this: {text}." for text in dict.fromkeys((*self.warnings, *self.mistakes))),
        )

    def put(self, path: str, value: Any) -> None:
        """Set a key of the plan. An error in it will point at the setting read last."""
        *sections, key = keys = path.split(".")
        target = self.data
        for section in sections:
            target = target.setdefault(section, {})
            if target is None:  # The trainer has no such phase.
                return
        target[key] = value
        self.origins[tuple(keys)] = (self.settings.last or self.settings.at).origin

    def adopt(self, **habits: Any) -> None:
        """Set some fields of `habits`."""
        self.habits = attrs.evolve(self.habits, **habits)

    def in_trainer(self, phase: str, component: str, **state: Any) -> None:
        """Where the trainer itself has a component, though a Placer would do better."""
        self.habits = self.habits.with_state(phase, component, **state)

    def list_unaccounted(self, effects: Mapping[str, str]) -> None:
        """These settings take memory in ways that a plan cannot describe. List those in use."""
        self.unaccounted += [f"{k} ({why})" for k, why in effects.items() if self.settings.is_on(k)]

    def cannot_size(self, cause: str) -> None:
        """Give no figure at all, as one that left this out would mislead."""
        self.adopt(not_sized=(*self.habits.not_sized, cause))

    def other_file(self, key: str, default: str = "") -> Settings | None:
        """The file that a setting names, such as a dataset's. If it is missing, a note says so."""
        if not (path := self.find_file(key, default)):
            return None
        data, origins = files.read_file(path)
        return self._other_files.setdefault(path, Settings(data, Position(origins)))

    def find_file(self, key: str, default: str = "") -> Path | None:
        """The same, for a file that the reader parses itself."""
        name = self.settings.text(key, default)
        if name and (path := find_path(name, self.path)):
            self.inputs.append(path.resolve())
            return path
        if name:
            self.assumed.append(
                f"the sizes in {name} ({key}), since that file was not found. Put a copy of it "
                "beside the job file"
            )
        return None

    def checkpoint(self, key: str, component: str | None = None) -> Checkpoint:
        """The weights that a setting names, which are that component's if one is given."""
        name = ""
        with contextlib.suppress(PlanError):  # Only running its script would tell the name.
            name = self.settings.peek(key)
        found = self.checkpoints[key] = checkpoints.read(checkpoints.locate(name, self.path))
        if found.fault:
            self.assumed.append(
                f"{key} is what its name says, as its header cannot tell: {found.fault}"
            )
        if found.path and component:
            self.files[component] = found
        return found

    def read_weights(self, key: str) -> Checkpoint:
        """Find the denoiser's checkpoint. One that the user gives as the model takes its place."""
        self.weights = self.checkpoint(key)
        if self.given_model and is_checkpoint(self.given_model):
            self.weights = checkpoints.given(self.given_model)
        return self.weights

    @property
    def storage(self) -> Storage | None:
        """How the denoiser is stored, if a header shows it."""
        return self.weights.storage(self.facts.table(self.facts.denoiser))

    def keep_packed(self) -> None:
        """The trainer holds the denoiser as its GGUF file has it, as a Placer does."""
        self.put(f"files.{self.facts.denoiser}", str(self.weights.path))

    def cannot_load(self, checkpoint: Checkpoint, cause: str) -> None:
        self.mistakes.append(f"{checkpoint.path}: {self.trainer.name} {cause}")

    def check_plain(self, checkpoint: Checkpoint, storage: Storage | None) -> None:
        """For a trainer that takes a checkpoint's tensors for the weights themselves."""
        if checkpoint.is_gguf:
            self.cannot_load(checkpoint, "cannot read GGUF. Give it a .safetensors file")
        elif storage and storage.has_scales:
            cause = "does not apply the scales of this fp8 file. Give it one in 16 bits"
            self.cannot_load(checkpoint, cause)

    def use_model(self, model: str) -> None:
        if not self.facts.blocks:  # An earlier reading may have found them.
            folder = Path() if self.given_model else self.path.parent
            self.facts = self.look_up(sources.anchor_model(model, folder))
        self.put("model", model)
        if self.facts.extra_roles:
            self.put("roles", dict(self.facts.extra_roles))

    def set_size(self, height: int, width: int, frames: int = 1) -> None:
        """Trainers cut images and clips down to what the model can take, and so does this."""
        self._put_size("resolution", "frames", height, width, frames)

    def set_sample_size(self, height: int, width: int, frames: int = 1) -> None:
        self._put_size("sample_resolution", "sample_frames", height, width, frames)

    def _put_size(self, size_key: str, frames_key: str, *sizes: int) -> None:
        *sides, frames = sizes
        step, frame_step = self.facts.side_step, self.facts.frame_step
        height, width = (side // step * step or side for side in sides)
        self.put(f"workload.{size_key}", height if height == width else [height, width])
        if frames > 1:
            frames = frames - (frames - 1) % frame_step if frame_step else 1
        self.put(f"workload.{frames_key}", frames)

    def set_control_images(self, count: int, key: str) -> None:
        """With none, an edit model keeps its default of one."""
        if count and self.facts.takes_control_images:
            self.put("workload.control_images", count)
        elif count:
            self.unaccounted.append(f"{key} (this model is sized without control images)")

    def assume_short_captions(self) -> None:
        """The trainer gives the denoiser only a caption's own tokens."""
        self.put("workload.text_tokens", ASSUMED_TOKENS)
        self.assumed.append(
            f"captions of up to {ASSUMED_TOKENS} tokens. For another length, add "
            "--set workload.text_tokens=N"
        )

    def set_network(self, network: Network | None) -> None:
        """Its figures hold for a shipped model. Any other may have another size, and is traced."""
        if models.shipped_family(self.data["model"]):
            self.adopt(network=network)

    def set_adapter(self, adapter: Adapter) -> None:
        """A plan knows only plain LoRAs, so it gets a small one in the adapter's place."""
        self.put("workload.lora_rank", adapter.rank if adapter.kind == LORA else _STAND_IN_RANK)
        self.put("workload.lora_targets", "all-linear")
        self.adopt(adapter=adapter)

    def set_optimizer(self, key: str, spelling: str) -> None:
        optimizer, is_same = nearest_optimizer(spelling)
        if not is_same:
            self.unaccounted.append(f"{key} ({quote(spelling)} is counted as {optimizer})")
        self.put("workload.optimizer", optimizer)

    def set_steps(self, key: str, epochs: str | None = None, per_update: int = 1) -> None:
        """The run's length, unless a number of `epochs` decides it. It never stops a reading."""
        with contextlib.suppress(PlanError):
            if self.settings.is_on(key) and not (epochs and self.settings.is_on(epochs)):
                self.put(
                    "workload.steps", min(self.settings.count(key) // per_update, 10**12) or None
                )

    def tile_vae(self, key: str) -> None:
        if self.facts.can_tile:
            self.put("workload.vae_tiling", True)
        else:
            self.unaccounted.append(f"{key} (the VAE is counted without tiles)")

    def stream(self, key: str, counts: Mapping[str, int], with_learners: bool = False) -> None:
        """Keep this many blocks of each component off the card, as the setting `key` asks."""
        if not self.facts.blocks:
            self.unaccounted.append(f"{key} (the model's blocks are not known)")
        if not any(counts.values()):
            return
        # A component's name may be a role too, and would then address its other members.
        others = [other for name in counts for other in self.facts.members(name)]
        train = self.data.get("phases", {}).get("train", {})
        for name in others:
            if "stream_blocks" not in train.get(name, {}):
                self.put(f"phases.train.{name}.stream_blocks", 0)
        for name, count in counts.items():
            self.put(f"phases.train.{name}.stream_blocks", min(count, self.facts.blocks[name]))
            if with_learners:
                self.put(f"phases.train.{name}.stream_trainable", True)

    def swap(self, key: str, ways: Mapping[str, Swapping], with_learners: bool = False) -> None:
        """The same, for a trainer that has its own way with each component's blocks."""
        self.stream(key, {name: len(way.blocks or ()) for name, way in ways.items()}, with_learners)
        self.adopt(swapping={**self.habits.swapping, **ways})

    def sample_beside_denoiser(self) -> None:
        """It never leaves the card, not even while the VAE decodes."""
        for phase in _SAMPLING:
            self.in_trainer(phase, "unet", device=Place.ACCELERATOR)

    def sample_in_turn(self, *roles: str) -> None:
        """While sampling, the components of these roles are never on the card together."""
        for role in roles:
            self.put(f"phases.sample.{role}.device", Place.ON_DEMAND)

    def cache_prompts(self, encoder: str) -> None:
        """Samples need no encoder. It stays on demand, so that a Placer can still make them."""
        self.sample_in_turn(encoder, "unet")
        self.adopt(caches_prompts=(encoder,))

    def cache_images(self, at_once: int) -> None:
        self.adopt(images_cached_at_once=at_once)

    def cast_8_bits(self) -> None:
        self.adopt(unpacked_copies=1, unpacker=Unpacker.CAST)

    def leave_out_second_expert(self) -> None:
        """The run loads only one of Wan 2.2's two denoisers, which are the same size."""
        self.put("phases.train.transformer_2.trainable", "none")
        for phase in ("train", *_SAMPLING):
            self.put(f"phases.{phase}.transformer_2.device", Place.RELEASED)

    def never_samples(self) -> None:
        for phase in _SAMPLING:
            self.put(f"phases.{phase}", None)

    def offer(
        self, what: str, *steps: Edits, price: Price = Price.TIME, quantizes_denoiser: bool = False
    ) -> None:
        """Let `fit` advise this. Offer only what the trainer accepts beside the other offers."""
        if steps:
            self.levers.append(Lever([Change(what, e) for e in steps], price, quantizes_denoiser))


def find_path(name: str, job_file: Path) -> Path | None:
    """The file that a job means by this name, if it is at hand."""
    return next(filter(os.path.isfile, _places(name, job_file)), None)


def _places(name: str, job_file: Path) -> Iterator[Path]:
    """A path starts in the trainer's folder, which may be above the job's, or anywhere else."""
    path = Path(os.path.expanduser(name.replace("\\", "/")))
    above: Iterable[Path] = Path(os.path.abspath(job_file)).parents
    yield from (folder / path for folder in (job_file.parent, Path(), *above))
    yield from (job_file.parent.joinpath(*path.parts[-n:]) for n in (4, 3, 2) if path.parts[n:])
    yield from (folder / path.name for folder in (job_file.parent, job_file.parent / os.pardir))
