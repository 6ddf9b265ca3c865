"""The commands of a script that start a Python program, and which of them train."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import attrs

from placement.formats.shells import words
from placement.formats.shells.script import Command, Script
from placement.formats.shells.words import Doubt, Kind, Word
from placement.jobs.forms import foreign, options
from placement.jobs.forms.form import Launch
from placement.jobs.forms.options import Option

_LAUNCHERS = {
    "accelerate": r"accelerate([.-].*)?",
    "torchrun": r"torchrun(\.exe)?|torch\.distributed\.\w+",
    "deepspeed": r"deepspeed(\.exe)?",
    "python": r"(python[\d.w]*|py|uv)(\.exe)?",
}
# The variables that a launcher reads, and the option that each stands for.
_VARIABLES = {
    "cuda_visible_devices": "cuda_visible_devices",
    "accelerate_use_deepspeed": "use_deepspeed",
    "accelerate_use_fsdp": "use_fsdp",
}
_ONLY_PRINTS = r"echo\W?|printf|write-\w+|title|log\w*|print\w*|info|warn|p?grep|pkill"
_KOHYA_SCRIPT = (
    r"(\w+_)?train(_network|_db|_textual_inversion\w*|_control_?net\w*)|\w+_train|fine_tune"
)
_KOHYA_OPTIONS = {"dataset_config", "config_file", "train_data_dir", "in_json", "dit"}


@attrs.frozen
class Invocation:
    """One command that starts a Python program."""

    command: Command
    launcher: str
    launcher_options: Sequence[Option]
    program: Word
    """Its file's name, or its module's."""
    options: Sequence[Option]
    strays: Sequence[Word]

    @property
    def name(self) -> str:
        return words.text_of(self.program).lower().removesuffix(".py").rpartition(".")[2]

    @property
    def start(self) -> int:
        first = self.command.words[0][0]
        return first.spans[0][0] if first.spans else self.command.end

    @property
    def is_kohyas(self) -> bool:
        """A script that someone has renamed is told by its options."""
        names = {option.name for option in self.options}
        if "network_module" in names:
            return "train" in self.name or bool(names & _KOHYA_OPTIONS)
        if foreign.trainer_of_command(self.name, names) or not self.has_known_name:
            return False
        return self.name.endswith("_network") or bool(names & _KOHYA_OPTIONS)

    @property
    def has_known_name(self) -> bool:
        return bool(re.fullmatch(_KOHYA_SCRIPT, self.name)) and not words.doubt_of(self.program)

    def option(self, name: str) -> list[Option]:
        return [option for option in self.options if option.name == name]

    def launch(self, script: Script) -> Launch:
        settings, _ = options.as_settings(self.launcher_options, script, self.start)
        for name, value in self.command.variables.items():
            if key := _VARIABLES.get(name.lower().removeprefix("env:")):
                settings.data[key] = words.text_of(value).strip('" ')
        return Launch(self.launcher, settings)


def invocations(script: Script) -> Iterator[Invocation]:
    for command in _with_cut_off_lines(script):
        names = [words.text_of(words.file_name(word)).lower() for word in command.words]
        names[0] = names[0].removeprefix("!")  # As in a notebook's cell.
        index = None if re.fullmatch(_ONLY_PRINTS, names[0]) else _program_index(command, names)
        if index is None:
            continue
        before = names[:index]
        found = [k for k, p in _LAUNCHERS.items() if any(re.fullmatch(p, n) for n in before)]
        if index and not found and not words.doubt_of(command.words[0]):
            continue
        launcher = found[0] if found else "accelerate" if "launch" in before else "python"
        own, strays = options.parse(command.words[index + 1 :])
        program = words.file_name(command.words[index])
        launcher_options = options.parse(command.words[:index])[0]
        yield Invocation(command, launcher, launcher_options, program, own, strays)


def _program_index(command: Command, names: Sequence[str]) -> int | None:
    for index, name in enumerate(names):
        is_module = index and "-m" in names[max(0, index - 4) : index] and "train" in name
        if (name.endswith(".py") and name != "launch.py") or is_module:
            return index
    # The program is in a variable that is not known. It stands before the trainer's first option.
    own = [n for n, name in enumerate(names) if re.match(r"--(pretrained_|dit\b|dataset_c)", name)]
    return own[0] - 1 if own and own[0] and words.doubt_of(command.words[own[0] - 1]) else None


def _with_cut_off_lines(script: Script) -> list[Command]:
    """A line of options is what remains of a command in which a line does not go on."""
    commands: list[Command] = []
    joined: list[Word] = []
    for command in script.commands:
        if not (commands and words.text_of(command.words[0]).startswith("--")):
            joined = list(command.words)
            commands.append(attrs.evolve(command, words=joined))
        elif script.is_pasted:
            joined += command.words
            commands[-1] = attrs.evolve(commands[-1], end=command.end)
        else:
            cause = f"it is cut off, as the command ends in line {script.line(commands[-1].end)}"
            doubt = Doubt(Kind.CONDITIONAL, cause)
            joined += [words.doubted(word, doubt) for word in command.words]
    return commands
