"""What a denoiser's signature and config say about it, and what `denoisers.json` adds.

docs/architecture.md describes that file.
"""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from placement.errors import PlanError
from placement.models.table import DENOISER, USUAL_TOKENS, Geometry
from placement.models.trace_settings import Sizes

# The ways in which latents are laid out, as names of sizes.
LAYOUTS = {
    "image": ("batch", "channels", "height", "width"),
    "video": ("batch", "channels", "frames", "height", "width"),
    "frames first": ("batch", "frames", "channels", "height", "width"),
    "channels last": ("batch", "frames", "height", "width", "channels"),
    "tokens": ("batch", "patches", "channels"),
}
_ENTRY_KEYS = """
    arguments latents video patch window channels tokens extra_tokens control_tokens guided_batch
    vae native positions audio_per_frame untraced
    """.split()
# The compression in space and time that goes with this many channels. Pixels have 1 or 3.
_USUAL_VAES: dict[int | None, tuple[int, int]] = {
    1: (1, 1),
    3: (1, 1),
    4: (8, 4),
    16: (8, 4),
    48: (16, 4),
}
_TIMES = {"timestep", "timesteps", "t"}
_SIGNS_OF_TOKENS = {"img_ids", "img_shapes", "video_coords"}


@functools.cache
def _data() -> dict[str, Any]:
    data: dict[str, Any] = json.loads((Path(__file__).parents[2] / "denoisers.json").read_bytes())
    return data


@attrs.frozen
class Denoiser:
    """One diffusers denoiser, as far as calling it goes."""

    class_name: str
    config: Mapping[str, Any]
    parameters: Mapping[str, inspect.Parameter]
    """Those of `forward`. The first takes the latents."""
    entry: Mapping[str, Any]
    """What `denoisers.json` says of its class."""

    def __attrs_post_init__(self) -> None:
        for key in self.entry:
            if key not in _ENTRY_KEYS:
                raise self.mistake(f"unknown key {key!r}. Use one of {', '.join(_ENTRY_KEYS)}")
        if self.layout not in LAYOUTS:
            raise self.mistake(f"unknown latents {self.layout!r}. Use one of {list(LAYOUTS)}")

    def mistake(self, what: str) -> PlanError:
        return PlanError(f"denoisers.json, {self.class_name}: {what}.")

    @classmethod
    def of(cls, model: Any) -> Denoiser | None:
        """A subclass is called as its base in diffusers is. `None` if it is no denoiser."""
        bases = (base for base in type(model).__mro__ if base.__module__.startswith("diffusers."))
        base: Any = next(bases, None)
        if base is None or not hasattr(model, "config") or hasattr(model, "decode"):
            return None
        parameters = dict(list(inspect.signature(base.forward).parameters.items())[1:])
        entry = _data()["classes"].get(base.__name__)
        if entry is None and not _TIMES & parameters.keys():
            return None
        return cls(base.__name__, model.config, parameters, entry or {})

    def rule_for(self, argument: str) -> Any:
        """How to make an argument of `forward`, or `None` if it is left out."""
        return (_data()["arguments"] | self.entry.get("arguments", {})).get(argument)

    def may_go_without(self, argument: str) -> bool:
        """Whether an argument that has no rule can be left out.

        Captions and images are often optional too, so that is not assumed of an unlisted class.
        """
        parameter = self.parameters[argument]
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            return True
        if parameter.default is None:
            return self.class_name in _data()["classes"] or argument in _data()["left_out"]
        return parameter.default is not parameter.empty

    def setting(self, name: str) -> Any:
        """The class's entry for a name, or else its config's, under any usual spelling.

        Each gives a number, a key of the config, or a list of those, of which the first set counts.
        """
        given = self.entry.get(name, _data()["config_keys"].get(name, name))
        for choice in given if isinstance(given, list) else [given]:
            value = self.config.get(choice) if isinstance(choice, str) else choice
            if value:
                return value
        return None

    @property
    def is_video(self) -> bool:
        if "video" in self.entry:
            return bool(self.entry["video"])
        stated_layout = LAYOUTS.get(self.entry.get("latents", ""), ())
        return "3D" in self.class_name or "frames" in stated_layout

    @property
    def layout(self) -> str:
        if "latents" in self.entry:
            return str(self.entry["latents"])
        if _SIGNS_OF_TOKENS & self.parameters.keys():
            return "tokens"
        return "video" if self.is_video else "image"

    @property
    def patch(self) -> int:
        """The latent cells per side of a token. An image pipeline that packs them takes 2 x 2."""
        if "patch" in self.entry:
            return int(self.entry["patch"])
        if self.layout == "tokens" and not self.is_video:
            return 2
        size = self.config.get("patch_size") or 1
        return int(size if isinstance(size, int) else size[-1])

    @property
    def frame_patch(self) -> int:
        size = self.config.get("patch_size")
        if isinstance(size, list | tuple) and len(size) == 3:
            return int(size[0])
        return int(self.config.get("patch_size_t") or 1)

    def sizes(self, sizes: Sizes) -> dict[str, int]:
        """The sizes of one call, by the names that shapes use."""
        rows, columns = sizes.height // self.patch, sizes.width // self.patch
        frames = self.entry.get("window", sizes.frames)
        steps = -(-frames // self.frame_patch)  # A pipeline pads a clip to whole patches.
        patches = steps * rows * columns
        return {
            "batch": sizes.batch,
            "frames": steps * self.frame_patch,
            "all_frames": sizes.batch * steps * self.frame_patch,
            "height": sizes.height,
            "width": sizes.width,
            "rows": rows,
            "columns": columns,
            "patches": patches,
            "patch": self.patch,
            "patch_channels": (self.setting("channels") or 0) * self.patch**2,
            "text": sizes.tokens,
            "sequence": sizes.tokens + patches,
            "audio": sizes.audio,
            "axes": len(self.config.get("axes_dims_rope") or "fhw"),
        }

    def geometry(self) -> Geometry:
        levels = self.config.get("block_out_channels") if "UNet" in self.class_name else None
        native, positions = self.setting("native"), self.setting("positions")
        usual_vae = self.entry.get("vae", _USUAL_VAES.get(self._latent_channels(), ()))
        return Geometry(
            kind=DENOISER,
            scale=self.patch,
            cell=2 ** (len(levels) - 1) if levels else self.patch,
            video=self.is_video,
            channels=self._latent_channels(),
            usual_vae=usual_vae,
            native=native[0] if isinstance(native, list | tuple) else native,
            max_side=positions and positions * self.patch,
            tokens=self.setting("tokens") or USUAL_TOKENS,
            extra_tokens=self.entry.get("extra_tokens", 0),
            control_tokens=self.entry.get("control_tokens", self._usual_control_tokens()),
            audio_per_frame=self.entry.get("audio_per_frame", 0),
            guided_batch=self.entry.get("guided_batch", 1),
        )

    def _usual_control_tokens(self) -> int | None:
        """Where a pipeline packs the tokens, it can put those of other images after them."""
        return 0 if self.layout == "tokens" and not self.is_video else None

    def _latent_channels(self) -> int | None:
        """Those of one latent cell. An input may also have a mask's, and an output a variance's."""
        inputs, outputs = self.setting("channels"), self.config.get("out_channels")
        if not isinstance(inputs, int):
            return None
        if self.layout != "tokens":
            return min(inputs, outputs or inputs)
        outputs = (outputs or inputs) * (self.config.get("patch_size") or 1) ** 2
        return int(min(inputs, outputs) // self.patch**2)
