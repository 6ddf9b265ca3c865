"""SimpleTuner's `config.env`, whose variables stand for its options."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

import attrs

from placement.errors import PlanError
from placement.formats import editing, files
from placement.formats.position import KeyPath, Position
from placement.formats.shells import dialects, words
from placement.formats.shells.script import Script, encode
from placement.jobs.forms import flags, options
from placement.jobs.forms.form import Form, Line
from placement.jobs.forms.options import Option
from placement.jobs.settings import Edits, Settings, Unresolved

NAME = "config.env"
_EXTRA = "TRAINER_EXTRA_ARGS"
# The variables that SimpleTuner reads and that bear on memory, by the option that each gives.
_VARIABLES = {
    **{
        option: option.upper()
        for option in """
        model_type model_family train_batch_size resolution resolution_type mixed_precision
        optimizer base_model_precision quantize_via quantization_config use_ema use_dora lora_type
        lycoris_config flux_lora_target gradient_accumulation_steps text_encoder_batch_size
        text_cache_ondemand text_cache_disable enable_chunked_feed_forward sdnq_weights_dtype
        gradient_checkpointing_offload_attention validation_prompt validation_resolution
        validation_guidance validation_guidance_real validation_step_interval
        validation_epoch_interval accelerate_extra_args
        """.split()
    },
    "pretrained_model_name_or_path": "MODEL_NAME",
    "data_backend_config": "DATALOADER_CONFIG",
    "gradient_checkpointing": "USE_GRADIENT_CHECKPOINTING",
    "validation_steps": "VALIDATION_STEPS",
    "max_train_steps": "MAX_NUM_STEPS",
    "num_processes": "TRAINING_NUM_PROCESSES",
    "num_machines": "TRAINING_NUM_MACHINES",
    "accelerate_config": "ACCELERATE_CONFIG_PATH",
}
_OLD_SWITCHES = {
    "FLUX": "flux",
    "STABLE_DIFFUSION_3": "sd3",
    "STABLE_DIFFUSION_LEGACY": "sd1x",
    "KOLORS": "kolors",
    "PIXART_SIGMA": "pixart_sigma",
}
_PATHS = ("data_backend_config", "pretrained_model_name_or_path", "validation_prompt")


@attrs.frozen(kw_only=True)
class EnvForm(Form):
    script: Script
    extra: dict[str, Option]
    """The options in `TRAINER_EXTRA_ARGS`, which win over the variables."""

    def own_name(self, key: str) -> str:
        return key if key in self.extra else _VARIABLES.get(key, key)

    def lines(self, settings: Settings, key: str, edits: Edits) -> list[Line]:
        change = self._in_place(key, edits[key])
        at = self.script.origin(change[0][0]) if change else None
        text = self._statement(key, edits[key])
        if change and key in self.extra:
            text = f"--{key}={change[1]}"
        return [Line(self.own_name(key), edits[key], text, at)]

    def copies(self, settings: Settings, edits: Edits, target: Path) -> dict[Path, bytes]:
        text = self.script.text
        ending = editing.line_ending(text)
        end = len(text.rstrip("\r\n"))
        changes = []
        for key, value in edits.items():
            added = (end, end), ending + self._statement(key, value)
            changes.append(self._in_place(key, value) or added)
        return {target: encode(editing.replaced(text, changes))}

    def _in_place(self, key: str, value: object) -> editing.Replacement | None:
        own = self.script.variables.get(_VARIABLES.get(key, ""), ())
        option = self.extra.get(key, Option(key, [own], []))
        is_direct = key in self.extra or all(len(piece.spans) == 1 for piece in own)
        return flags.in_place(option, _text(value)) if is_direct else None

    def _statement(self, key: str, value: object) -> str:
        """SimpleTuner expands no variable in this file, but it does take `+=`."""
        if key in _VARIABLES and key not in self.extra:
            return f"export {_VARIABLES[key]}={shlex.quote(_text(value))}"
        return f'export {_EXTRA}+=" --{key}={_text(value)}"'


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_env(path: Path, content: bytes = b"") -> bool:
    is_named = ".env" in (*path.suffixes, path.name) or path.suffix.lower() == ".env"
    return is_named or (b"export MODEL_TYPE=" in content and b".py" not in content)


def read(path: Path, content: bytes) -> Form:
    """Beside a `config.json` or `config.toml`, SimpleTuner takes the job from that."""
    script, _ = dialects.follow(path, content)
    backend = words.text_of(script.variables.get("CONFIG_BACKEND", ())).lower()
    for other in (path.with_suffix(".json"), path.with_suffix(".toml")):
        if path.name == NAME and backend != "env" and other.is_file():
            data, origins = files.read_file(other)
            assumed = [f"the job is {other}, which SimpleTuner prefers to the {NAME} beside it"]
            return Form(path=other, whole=Settings(data, Position(origins)), assumed=assumed)
    settings, extra = settings_of(script)
    warnings = list(script.warnings)
    if "model_family" not in settings.data:
        settings.data["model_family"] = family = _old_family(path, script, settings)
        warnings.append(f"today's SimpleTuner needs MODEL_FAMILY={family} in {path.name}")
    return EnvForm(
        path=path,
        whole=settings,
        inputs=script.included,
        warnings=warnings,
        script=script,
        extra=extra,
    )


def settings_of(script: Script) -> tuple[Settings, dict[str, Option]]:
    """Return the settings, and those of them that are in `TRAINER_EXTRA_ARGS`."""
    names = "|".join([*_VARIABLES.values(), _EXTRA])
    if spaced := re.search(rf"(?m)^(export +)?({names})( +=|= +[^\s#])", script.text):
        raise script.error(spaced.start(), f"write {spaced[2]}=VALUE, with no space beside the =.")
    data: dict[str, object] = {}
    origins: dict[KeyPath, str] = {}
    for key, name in _VARIABLES.items():
        if not (value := script.variables.get(name)):
            continue
        data[key] = words.text_of(value)
        origins[key,] = script.origin(value[0].spans[0][0] if value[0].spans else 0)
        if key not in _PATHS and (doubt := words.doubt_of(value)):
            data[key] = Unresolved(f"{name} cannot be worked out: {doubt.cause}. Write its value.")
    extra = options.parse(words.split_at_spaces(script.variables.get(_EXTRA, ())))[0]
    settings = options.beneath(options.as_settings(extra, script, 0)[0], data, Position(origins))
    return attrs.evolve(settings, holds_options=False), {option.name: option for option in extra}


def _old_family(path: Path, script: Script, settings: Settings) -> str:
    """Older versions had a switch for each family, and trained SDXL without one."""
    switches = {name: script.variables[name] for name in _OLD_SWITCHES if name in script.variables}
    for name, value in switches.items():
        if words.text_of(value).lower() == "true":
            return _OLD_SWITCHES[name]
    if switches:
        return "sdxl"
    if settings.data.keys() & {"model_type", "pretrained_model_name_or_path"}:
        raise PlanError(f"{path}: a SimpleTuner job needs MODEL_FAMILY, such as flux or sdxl.")
    raise PlanError(
        f"{path}: this sets neither MODEL_FAMILY nor MODEL_NAME, so it holds no SimpleTuner job. "
        "If it goes with a config.json, give that file."
    )
