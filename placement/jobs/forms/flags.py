"""The changes to a script's text that set, or take out, one option of a command."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import attrs

from placement.formats import editing
from placement.formats.editing import Replacement
from placement.formats.shells.dialects import Shell
from placement.formats.shells.words import Span, Word
from placement.jobs.forms import options
from placement.jobs.forms.commands import Invocation
from placement.jobs.forms.options import Option

_PLAIN = r"[\w./:=+-]+"
"""Text that means the same in any shell, within quotation marks or without."""
# In PowerShell, the statement that adds one argument to a list, before and after that argument.
_ADDS = r"(\[void\] *|\$null *= *)?\$\w+(\.Add\( *| *\+= *)\Z", r" *(\)( *\| *Out-Null)?)?"


@attrs.frozen
class FlagEditor:
    text: str
    shell: Shell
    invocations: Sequence[Invocation]
    """All that the script has, since they may share variables."""

    def spell(self, key: str, value: object) -> str:
        mark = self.shell.quotation_mark
        spelt = []
        for word in options.spell(key, value):
            escaped = word.replace(mark, self.shell.escaped_mark)
            spelt.append(word if re.fullmatch(_PLAIN, word) else f"{mark}{escaped}{mark}")
        return " ".join(spelt)

    def changes(self, invocation: Invocation, key: str, value: object) -> list[Replacement]:
        """The first is at the place that a person would change."""
        present = invocation.option(key)
        if options.is_off(value):
            return [change for option in present for change in self._removed(option)]
        if present and (change := self._in_place(present[-1], value)):
            return [change]
        removed = [change for option in present for change in self._removed(option)]
        return [*removed, self._appended(invocation, self.spell(key, value))]

    def _in_place(self, option: Option, value: object) -> Replacement | None:
        """Where a variable holds the value and no other option has it, that is what changes."""
        change = in_place(option, value)
        others = [o for each in self.invocations for o in each.options if o.name != option.name]
        spans = {p.spans[-1] for other in others for w in other.values for p in w if p.spans}
        if change and any(change[0][0] <= start < change[0][1] for start, _ in spans):
            return None
        return change

    def _appended(self, invocation: Invocation, spelt: str) -> Replacement:
        end = invocation.command.end
        lines = re.split(r"\r\n?|\n", self.text[invocation.start : end])
        if len(lines) == 1:
            return (end, end), f" {spelt}"
        indent = lines[-1].removesuffix(lines[-1].lstrip())
        return (
            end,
            end,
        ), f" {self.shell.continuation}{editing.line_ending(self.text)}{indent}{spelt}"

    def _removed(self, option: Option) -> list[Replacement]:
        through = option.name_piece.spans[:-1]
        spans = [_extent(word, through) for word in option.words]
        if all(self.text[a[1] : b[0]].isspace() for a, b in itertools.pairwise(spans)):
            spans = [(spans[0][0], spans[-1][1])]
        return [(self._with_separator(span), "") for span in spans]

    def _with_separator(self, span: Span) -> Span:
        """With the space, the comma or the line's end that would be left over."""
        start, end = span
        before, after = self.text[max(0, start - 200) : start], self.text[end : end + 200]
        goes_on = rf"[ \t]*{re.escape(self.shell.continuation)}[ \t]*\r?\n"
        if adds := re.search(_ADDS[0], before, re.IGNORECASE):
            closing = re.match(_ADDS[1], after, re.IGNORECASE)
            if closing and not after.lstrip().startswith(","):
                return self._with_blank_line((start - len(adds[0]), end + closing.end()))
        if following := re.match(r"\s*,\s*|[ \t]+(?=[-$%\"'])", after):
            return start, end + following.end()
        leading = re.search(rf"(,\s*|({goes_on})?[ \t]*)\Z", before)
        return self._with_blank_line((start - len(leading[0] if leading else ""), end))

    def _with_blank_line(self, span: Span) -> Span:
        line = self.text.rfind("\n", 0, span[0]) + 1
        rest = re.compile(r"[ \t]*\r?\n").match(self.text, span[1])
        return (line, rest.end()) if rest and not self.text[line : span[0]].strip() else span


def in_place(option: Option, value: object) -> Replacement | None:
    """Write a value over an option's own, if that is written in one run. A folder is kept."""
    if len(option.values) != 1 or isinstance(value, list | bool):
        return None
    pieces, new = [piece for piece in option.values[0] if piece.text], str(value)
    slashes = [index for index, piece in enumerate(pieces) if piece.text in ("/", "\\")]
    folder = "".join(piece.text for piece in pieces[: slashes[-1] + 1]) if slashes else ""
    if folder and new.startswith(folder):
        pieces, new = pieces[slashes[-1] + 1 :], new.removeprefix(folder)
    spans = [piece.spans[-1] for piece in pieces if piece.spans and not piece.doubt]
    is_one_run = all(a[1] == b[0] for a, b in itertools.pairwise(spans))
    if not (spans and len(spans) == len(pieces) and is_one_run and re.fullmatch(_PLAIN, new)):
        return None
    return (spans[0][0], spans[-1][1]), new


def _extent(word: Word, through: tuple[Span, ...]) -> Span:
    """Where a word is written, in the text that its option's name came `through`."""
    chains = [piece.spans for piece in word if piece.spans]
    depth = len(through)
    while any(len(chain) <= depth or chain[:depth] != through[:depth] for chain in chains):
        depth -= 1
    return chains[0][depth][0], chains[-1][depth][1]
