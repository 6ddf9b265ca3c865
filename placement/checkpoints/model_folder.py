"""A diffusers folder or hub id: its components' classes and configs."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from placement.errors import PlanError, first_line, quote, unknown
from placement.formats.files import read_json
from placement.log import logger

INDEX, CONFIG = "model_index.json", "config.json"

_ALWAYS_MODELS = ("unet", "transformer", "vae", "text_encoder", "controlnet")
# What a pipeline calls a model of diffusers, by the first of these words in its class's name.
_USUAL_NAMES = {"controlnet": "controlnet", "autoencoder": "vae", "vqmodel": "vae", "unet": "unet"}


class ModelClass(NamedTuple):
    library: str
    class_name: str

    @property
    def usual_name(self) -> str:
        """What a pipeline would call a component of this class."""
        if self.library == "transformers":
            return "text_encoder"
        for word, name in _USUAL_NAMES.items():
            if word in self.class_name.lower():
                return name
        return "transformer"


class ModelSpec(NamedTuple):
    """All that is needed to build a component."""

    library: str
    class_name: str
    config: dict[str, Any]


class Hub(NamedTuple):
    """Which revision of a model to take from the hub, and as whom."""

    revision: str | None = None
    token: str | bool | None = None


DEFAULT_HUB = Hub()


def is_hub_id(model: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", model))


def files_at_hand(model: str) -> Iterator[Path]:
    """A checkpoint, a folder's configs, or whatever the hub's cache holds of a model."""
    folder = Path(os.path.expanduser(model))
    if os.path.isdir(folder):
        for pattern in (INDEX, f"*{CONFIG}", f"*/*{CONFIG}"):
            yield from folder.glob(pattern)
    elif os.path.isfile(folder):
        yield folder
    elif is_hub_id(model):
        from huggingface_hub import constants

        yield from Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}").rglob("*")


def saved_class(config: Mapping[str, Any]) -> ModelClass | None:
    """The class that wrote a `config.json`, if a model did."""
    if config.get("_class_name"):
        return ModelClass("diffusers", str(config["_class_name"]))
    if isinstance(names := config.get("architectures"), list) and names:
        return ModelClass("transformers", str(names[0]))
    return None


class ModelFolder:
    """The folder of a pipeline or of one model, or the hub's copy of one.

    A hub's files are fetched by name, as they are needed. Offline, asking for any that the cache
    lacks is an error, and a repository holds much that no pipeline loads.
    """

    def __init__(self, model: str, shipped: Iterable[str] = (), hub: Hub = DEFAULT_HUB) -> None:
        """`shipped` has the other names that `model` could have meant."""
        self.model, self._hub = model, hub
        self.path = Path(os.path.expanduser(model))
        self._is_local = os.path.isdir(self.path)
        if not (self._is_local or is_hub_id(model)):
            if shipped and not os.path.exists(self.path) and self.path.name == model:
                raise PlanError(unknown("model", model, shipped))
            raise PlanError(f"the model {quote(model)} is not a diffusers folder or a hub id.")
        self.pipeline = ""
        """The name of its pipeline's class, if it has one."""
        self.classes: dict[str, ModelClass] = {}
        """Every component, tokenizers and schedulers too."""
        self.fetch([INDEX])
        if (self.path / INDEX).is_file():
            self._read_index()
        else:
            self._read_lone_model()

    def _read_index(self) -> None:
        self.pipeline = read_pipeline(self.path)
        for name, entry in sorted(read_json(self.path / INDEX).items()):
            if isinstance(entry, list) and len(entry) == 2 and all(entry):
                self.classes[name] = ModelClass(*map(str, entry))

    def _read_lone_model(self) -> None:
        self.fetch([CONFIG])
        file = self.path / CONFIG
        saved = saved_class(read_json(file)) if file.is_file() else None
        if saved is None:
            raise PlanError(
                f"{self.model}: has no {INDEX}, nor a model's {CONFIG}, so it is not a diffusers "
                "folder."
            )
        self.classes[saved.usual_name] = saved

    def specs(self, skipped: Collection[str] = ()) -> dict[str, ModelSpec]:
        """The components that have a `config.json`. Tokenizers and schedulers have none."""
        names = [name for name in self.classes if name not in skipped and "tokenizer" not in name]
        if (self.path / INDEX).is_file():
            self.fetch([INDEX, *(f"{name}/{CONFIG}" for name in names)])
        models = [name for name in names if name.startswith(_ALWAYS_MODELS)]
        if not all((self.path / name).is_dir() for name in models):
            self.fetch([INDEX, CONFIG])
        found = {}
        for name in names:
            config = self.path / self.prefix(name) / CONFIG
            if name in models or config.is_file():
                found[name] = ModelSpec(*self.classes[name], read_json(config))
        if not (found or skipped):
            raise PlanError(f"{self.path / INDEX}: names no model.")
        return found

    def prefix(self, name: str) -> str:
        """What the paths of a component's files start with.

        diffusers looks in the root for a component that has no folder of its own.
        """
        root_config = self.path / CONFIG
        has_own_folder = (self.path / name).is_dir() and (self.path / INDEX).is_file()
        if has_own_folder or not root_config.is_file():
            return f"{name}/"
        return "" if saved_class(read_json(root_config)) == self.classes[name] else f"{name}/"

    def files(self) -> set[str]:
        """The files in the repository, or those at hand if the hub cannot be asked."""
        if not self._is_local:
            from huggingface_hub import list_repo_files

            revision, token = self._hub
            try:
                return set(list_repo_files(self.model, revision=revision, token=token))
            except Exception as error:
                logger.debug("the hub does not list %r: %s", self.model, first_line(error))
        at_hand = [*self.path.glob("*"), *self.path.glob("*/*")]
        return {file.relative_to(self.path).as_posix() for file in at_hand}

    def fetch(self, files: list[str]) -> None:
        """Download those of these files that the repository has."""
        if self._is_local or not files:
            return
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(
                self.model, allow_patterns=files, revision=self._hub.revision, token=self._hub.token
            )
        except Exception as error:
            raise PlanError(_not_given(self.model, error)) from error
        self.path = Path(folder)


def _not_given(model: str, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, GatedRepoError):
        return (
            f"the model {quote(model)} is gated. Accept its licence at "
            f"https://huggingface.co/{model}, and {log_in}."
        )
    way_out = "Name a local diffusers folder instead."
    # The hub gives one answer for a repository that is private and for one that does not exist.
    if getattr(getattr(error, "response", None), "status_code", None) == 401:
        way_out = f"Check its name. If it is private or gated, accept any licence and {log_in}."
    return (
        f"the model {quote(model)} is not a folder, and the hub did not give it "
        f"({first_line(error)}). {way_out}"
    )


def read_pipeline(folder: Path) -> str:
    """The name of its pipeline's class."""
    return str(read_json(folder / INDEX).get("_class_name", ""))
