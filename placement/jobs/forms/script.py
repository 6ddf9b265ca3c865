"""A job in a launch script, or in a pasted command, for sd-scripts or musubi-tuner."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from placement.errors import PlanError, quote
from placement.formats import editing, files
from placement.formats.position import Position
from placement.formats.shells import dialects, words
from placement.formats.shells.script import Script, encode
from placement.jobs.caching import CachingFlag
from placement.jobs.forms import commands, foreign, form, options
from placement.jobs.forms.commands import Invocation
from placement.jobs.forms.flags import FlagEditor
from placement.jobs.forms.form import Form, Line
from placement.jobs.job import find_path
from placement.jobs.settings import Edits, Settings

MAX_COMMANDS = 16
_FOR_THE_CACHE_TOO = ("fp8_t5", "fp8_vl", "fp8_llm", "fp8_text_encoder")


@attrs.frozen(kw_only=True)
class ScriptForm(Form):
    """One training command of a script. Its advice is for all of them."""

    script: Script
    editor: FlagEditor
    training: Sequence[Invocation]
    config: tuple[Path, Settings] | None
    """The file of `--config_file`, over which the flags win."""
    caching_flags: Sequence[CachingFlag] = ()
    """A copy gives these to the script's own caching commands."""

    @property
    def what_to_set(self) -> str:
        if len(self.training) > 1:
            return "these flags in each of its training commands"
        return f"these flags in the command at {os.path.basename(self.whole.at.origin)}"

    def lines(self, settings: Settings, key: str, edits: Edits) -> list[Line]:
        value, lines = edits[key], []
        at = None
        if self.training[0].option(key):
            (start, end), _ = self.editor.changes(self.training[0], key, value)[0]
            at = self.script.origin(max(start, end - 1))
        if not options.is_off(value):
            return [Line(key, value, self.editor.spell(key, value), at)]
        if at:
            lines.append(Line(key, value, f"remove --{key}", at))
        if self.config and key in self._off_in_config(edits):
            path, config = self.config
            origin = config.flattened().find(key)[1].origin
            lines.append(Line(key, value, form.spell(path, key, value), origin))
        return lines

    def copies(self, settings: Settings, edits: Edits, target: Path) -> dict[Path, bytes]:
        others = {}
        if self.config and (off := self._off_in_config(edits)):
            path, config = self.config
            second = target.with_name(f"{target.stem}-{path.name}")
            others[second] = form.with_options(path, config, off)
            named = str(second.resolve())
            if second.parent.resolve() == path.parent.resolve():
                written = words.text_of(self.training[0].option("config_file")[-1].values[0])
                named = re.sub(r"[^/\\]*\Z", "", written, count=1) + second.name
            edits = {**edits, "config_file": named}
        changes = []
        for key, value in edits.items():
            for invocation in (*self.training, *self._caching(key)):
                changes += self.editor.changes(invocation, key, value)
        for flag, invocation in itertools.product(self.caching_flags, self.editor.invocations):
            if flag.script in invocation.name:
                changes += self.editor.changes(invocation, flag.key, flag.value)
        return {**others, target: encode(editing.replaced(self.script.text, changes))}

    def _off_in_config(self, edits: Edits) -> Edits:
        """No flag turns off what the second file turns on."""
        flat = self.config[1].flattened() if self.config else None
        return {k: v for k, v in edits.items() if flat and options.is_off(v) and flat.is_on(k)}

    def _caching(self, key: str) -> Iterator[Invocation]:
        for invocation in self.editor.invocations if key in _FOR_THE_CACHE_TOO else ():
            if "cache_text_encoder" in invocation.name and not invocation.option(key):
                yield invocation


def read(path: Path, content: bytes) -> list[Form]:
    """A form for each training command, or that of the job's file which the script names."""
    script, shell = dialects.follow(path, content)
    found = list(commands.invocations(script))
    training = [invocation for invocation in found if invocation.is_kohyas]
    if not training:
        return [_named_job(path, script, found)]
    if len(training) > MAX_COMMANDS:
        cause = f"past the limit of {MAX_COMMANDS} training commands. Keep the one to ask about."
        raise script.error(training[MAX_COMMANDS].start, cause)
    editor = FlagEditor(script.text, shell, found)
    return [_form_of(path, script, editor, training, each) for each in training]


def _form_of(
    path: Path, script: Script, editor: FlagEditor, training: list[Invocation], own: Invocation
) -> ScriptForm:
    settings, assumed = options.as_settings(own.options, script, own.start)
    of_strays, warnings = options.check_strays(own.strays, script, own.start)
    if doubt := words.doubt_of(own.program):
        if doubt.kind is words.Kind.CONDITIONAL:
            raise script.error(own.start, f"which script is run cannot be told: {doubt.cause}.")
        assumed.append(f"the trainer is the one that the options suggest, as {doubt.cause}")
    if config := _config_file(path, settings):
        flat = config[1].flattened()
        settings = options.beneath(settings, flat.data, flat.at)
    if "sample_prompts" not in settings.data:  # Only the caching script then runs the encoder.
        given = {key: True for key in _FOR_THE_CACHE_TOO if _caches_with(editor, key)}
        settings = options.beneath(settings, given, settings.at) if given else settings
    return ScriptForm(
        path=path,
        whole=attrs.evolve(settings, script=own.name if own.has_known_name else ""),
        launch=own.launch(script),
        inputs=[*script.included, *([config[0]] if config else [])],
        assumed=[*assumed, *of_strays, *outside(script)],
        warnings=[*script.warnings, *warnings],
        script=script,
        editor=editor,
        training=training,
        config=config,
    )


def _caches_with(editor: FlagEditor, key: str) -> bool:
    return any(
        "cache_text_encoder" in each.name and each.option(key) for each in editor.invocations
    )


def outside(script: Script) -> Iterator[str]:
    """What is assumed of the things that the script takes from elsewhere."""
    if script.taken_as_unset:
        yield f"the script is run without {', '.join(list(script.taken_as_unset)[:8])}"
    for name in dict.fromkeys(script.unread):
        yield f"{name}, which was not found, changes no option"


def with_launchers_precision(job: Form, is_musubi: bool) -> Form:
    """musubi-tuner falls back on accelerate's `--mixed_precision`. sd-scripts never looks at it."""
    key, launcher = "mixed_precision", job.launch.options
    if not isinstance(job, ScriptForm) or not launcher or key in job.whole.data:
        return job
    if not launcher.is_on(key):
        return job
    whole = options.beneath(job.whole, {key: launcher.text(key)}, launcher.at)
    if is_musubi:
        return attrs.evolve(job, whole=whole)
    # With one of these it would stop at once, so only the mended job has a size.
    must_mend = any(map(job.whole.is_on, ("fp8_base", "fp8_base_unet", "full_bf16", "full_fp16")))
    warning = (
        f"{(launcher.at / key).origin}: sd-scripts ignores accelerate's --{key}, and "
        f"{'stops' if must_mend else 'computes in fp32'} without its own. Add --{key} "
        f"{launcher.text(key)} after the script's name too"
    )
    warnings = [*job.warnings, warning]
    return attrs.evolve(job, whole=whole if must_mend else job.whole, warnings=warnings)


def _config_file(path: Path, settings: Settings) -> tuple[Path, Settings] | None:
    name, at = settings.find("config_file")
    if name is None:
        return None
    name = f"{str(name).removesuffix('.toml')}.toml"
    if not (found := find_path(name, path)):
        raise at.error(
            f"{quote(name)} (--config_file) was not found. Put a copy of it beside the script."
        )
    data, origins = files.read_file(found)
    return found, Settings(data, Position(origins), holds_options=True)


def _named_job(path: Path, script: Script, found: Sequence[Invocation]) -> Form:
    """ai-toolkit's and OneTrainer's commands only name a file. Any other is refused."""
    for invocation in found:
        origin, names = script.origin(invocation.start), [o.name for o in invocation.options]
        if trainer := foreign.trainer_of_command(invocation.name, names):
            raise foreign.not_read(origin, f"this starts {trainer}")
        named = [word for option in invocation.option("config_path") for word in option.values]
        for word in invocation.strays if invocation.name == "run" else named:
            name = words.text_of(word)
            if not name.lower().endswith(files.SUFFIXES):
                continue
            if not (file := find_path(name, path)):
                raise PlanError(f"{origin}: the job is in {quote(name)}. Give that file.")
            data, origins = files.read_file(file)
            return Form(
                path=file,
                whole=Settings(data, Position(origins)),
                launch=invocation.launch(script),
                inputs=[path, *script.included],
                assumed=[f"the job is {file}, which {origin} starts"],
            )
    raise _refusal(path, script, found)


def _refusal(path: Path, script: Script, found: Sequence[Invocation]) -> PlanError:
    if re.search(r"(?i)simpletuner[ /\\.]train", script.text):
        return PlanError(f"{path}: this starts SimpleTuner. Give its config.json or config.env.")
    if not found:
        return PlanError(
            f"{path}: no training command was found in this script. One starts with `accelerate "
            "launch` or `python`, and names a script such as flux_train_network.py. If it is in "
            "quotes, as after `bash -c`, paste it into a file of its own."
        )
    last = next((each for each in found if "train" in each.name), found[-1])
    origin, name = script.origin(last.start), words.text_of(last.program)
    if doubt := words.doubt_of(last.program):
        return PlanError(f"{origin}: which script is run cannot be told: {doubt.cause}.")
    if "cache" in name:
        return PlanError(f"{origin}: this only fills a cache. Give the script that trains.")
    return foreign.not_read(origin, f"this starts {quote(name)}")
