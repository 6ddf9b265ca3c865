"""The options of a command line, as settings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from placement.errors import quote
from placement.formats.position import KeyPath, Position
from placement.formats.shells import words
from placement.formats.shells.script import Script
from placement.formats.shells.words import Kind, Piece, Word
from placement.jobs.settings import Settings, Unresolved, plain_key

# Those that take no value, so that a variable after one is not taken for its value.
_SWITCHES = (
    r"cache_(latents|text).*|fp8_.*|full_[bf].16|gradient_checkpointing(_cpu_offload)?|sdpa|"
    r"xformers|.*_attn|network_train_.*|persistent_.*|enable_bucket|shuffle_caption|multi_gpu|"
    r"fused_backward_pass|no_half_vae|(high|low)v?ram|sample_at_first|split_mode"
)
# Of these, only the file's name bears on memory, and that only as a hint.
_WEIGHTS = r"pretrained_model_name_or_path|dit(_high_noise)?|turbo_dit|v?ae|t5(xxl)?|clip_[lg]"
_SCHEDULE = r"sample_every_.*|sample_at_first|sample_prompts"
_HARMLESS_ITEM = r"\w*(alpha|lr|lr_ratio|decay|betas|eps|coef)="
_MOST_VALUES = 64
FILES = ("dataset_config", "sample_prompts", "config_file")
"""The options that name a file which is read."""


@attrs.frozen
class Option:
    """One `--name`, with its values."""

    name: str
    values: Sequence[Word]
    words: Sequence[Word]
    """All of it as written. The first has the name, and after `=` a value too."""

    @property
    def name_piece(self) -> Piece:
        return next(piece for piece in self.words[0] if piece.text)

    @property
    def start(self) -> int:
        return self.name_piece.spans[-1][0]


def parse(arguments: Iterable[Word]) -> tuple[list[Option], list[Word]]:
    """Return the options, and the words that belong to none."""
    options: list[Option] = []
    strays = []
    for word in arguments:
        if name := re.match(r"--([A-Za-z][\w-]*)(=|$)", words.text_of(word)):
            equals = [index for index, piece in enumerate(word) if piece.text == "="]
            values = [word[equals[0] + 1 :]] if equals else []
            options.append(Option(plain_key(name[1]), values, [word]))
        elif options and _takes(options[-1], word):
            last = options.pop()
            options.append(Option(last.name, [*last.values, word], [*last.words, word]))
        else:
            strays.append(word)
    return options, strays


def _takes(option: Option, word: Word) -> bool:
    if option.name.endswith("_args") and option.values and "=" not in words.text_of(word):
        return False
    if option.name.endswith("_args") or option.name.startswith(("base_weights", "text_encoder_lr")):
        return len(option.values) < _MOST_VALUES
    return not option.values and not re.fullmatch(_SWITCHES, option.name)


def in_text(text: str) -> list[Option]:
    """Those of a setting that holds a part of a command line."""
    return parse(words.split_at_spaces(words.literal(text, 0)))[0]


def value_of(option: Option) -> Any:
    texts = [words.text_of(word) for word in option.values]
    if option.name.endswith("_args") or len(texts) > 1:
        return texts
    return texts[0] if texts else True


def as_settings(options: Iterable[Option], script: Script, at: int) -> tuple[Settings, list[str]]:
    """The last of a name wins. Return also what was taken for granted."""
    data, assumed = {}, []
    origins: dict[KeyPath, str] = {(): script.origin(at)}
    for option in options:
        data[option.name], note = _resolved(option)
        origins[option.name,] = script.origin(option.start)
        assumed += [f"{origins[option.name,]}: {note}"] if note else []
    return Settings(data, Position(origins), holds_options=True), assumed


def _resolved(option: Option) -> tuple[Any, str]:
    """The value, which is refused only if a reader asks for it, and what is assumed of it."""
    name, value = option.name, value_of(option)
    doubt = option.name_piece.doubt
    if re.fullmatch(_WEIGHTS, name) or name in FILES:
        last = option.values[-1] if option.values else ()
        doubt = doubt or words.doubt_of(words.file_name(last))
        if name in FILES and not doubt:
            value = words.known_part(last)
    else:
        telling = [w for w in option.values if not re.match(_HARMLESS_ITEM, words.text_of(w))]
        doubt = doubt or words.doubt_of(piece for word in telling for piece in word)
    if not doubt:
        return value, ""
    if re.fullmatch(_WEIGHTS, name):
        return value, f"--{name} names the usual weights, though {doubt.cause}"
    if re.fullmatch(_SCHEDULE, name):
        return value, f"samples are made, though for --{name} {doubt.cause}"
    way_out = "Write its value in the command"
    if doubt.kind is Kind.CONDITIONAL:
        way_out = "Write it in the command as you run it, or take it out"
    return Unresolved(f"--{name} cannot be worked out: {doubt.cause}. {way_out}."), ""


def check_strays(strays: Iterable[Word], script: Script, at: int) -> tuple[list[str], list[str]]:
    """A word that belongs to no option may hold some. Return what is assumed, and what is amiss."""
    assumed, warnings = [], []
    for word in strays:
        text, doubt = words.text_of(word), words.doubt_of(word)
        origin = script.origin(word[0].spans[0][0] if word[0].spans else at)
        if doubt and doubt.kind is Kind.COMPUTED:
            message = (
                f"some options cannot be worked out: {doubt.cause}. Write them in the command."
            )
            raise Position({(): origin}).error(message)
        if re.match(r"[\u2010-\u2015]-?\w", text):
            message = f"{quote(text)} begins with a dash from a web page. Type -- in its place."
            raise Position({(): origin}).error(message)
        if doubt and doubt.kind is Kind.UNSET:
            assumed.append(f"{origin}: {text} holds no options")
        elif not doubt:
            warnings.append(f"{origin}: {quote(text)} belongs to no option, and stops the trainer")
    return assumed, warnings


def is_off(value: object) -> bool:
    """An option with such a value is left out of a command."""
    return value in (False, "", None, [])


def spell(key: str, value: object) -> list[str]:
    """The words for one option, not yet quoted."""
    if value is True:
        return [f"--{key}"]
    return [f"--{key}", *map(str, value if isinstance(value, list) else [value])]


def beneath(settings: Settings, others: Mapping[str, Any], at: Position) -> Settings:
    """With these other options too, where `settings` lacks them."""
    under = {plain_key(key): (value, (at / key).origin) for key, value in others.items()}
    data = {key: value for key, (value, _) in under.items()} | settings.data
    origins: dict[KeyPath, str] = {(key,): origin for key, (_, origin) in under.items()}
    return attrs.evolve(settings, data=data, at=Position(origins | dict(settings.at.origins)))
