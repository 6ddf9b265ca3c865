"""Following a batch file, as Windows' cmd runs it."""

from __future__ import annotations

import re

import attrs

from placement.formats.shells import words
from placement.formats.shells.script import Script, Truth, compare, negated
from placement.formats.shells.words import Piece, Span, Word

_GOES_ON = r"\^[ \t]*+(?:\r\n?|\n|\Z)"
_QUOTED = r'"[^"\r\n]*+"?'
# Groups are atomic, and not possessive, as Python up to 3.11.4 matches those wrongly.
_OPERAND = rf'((?>(?:{_QUOTED}|[^\s="])+))'
_COMPARISON = rf"{_OPERAND}[ \t]*(==|equ|neq|lss|leq|gtr|geq)[ \t]*{_OPERAND}"
_PART = re.compile(
    rf'{_GOES_ON}|\^.|"|%%~?[a-z]*|%~[a-z]*\d|%[\d*]|%[\w.()-]++(?::[^%\r\n]*+)?%|!\w+!', re.I
)
_OPERATORS = {"==": "eq", "equ": "eq", "neq": "ne", "lss": "lt", "leq": "le", "gtr": "gt"}
_BUILT_IN = {"cd": ".", "userprofile": "~"}
_CHANGING = ("errorlevel", "date", "time", "random")


def read(script: Script) -> None:
    for name, value in _BUILT_IN.items():
        script.set(name, (Piece(value),))
    _Reader(script).block(is_inner=False)


def _expand(script: Script, span: Span) -> Word:
    """cmd puts in the variables first, so their quotation marks and spaces count as any do."""
    text, (at, end) = script.text, span
    pieces: list[Piece] = []
    quoted = False
    while part := _PART.search(text, at, end):
        pieces += words.literal(text[at : part.start()], at)
        mark, start, at = part[0], part.start(), part.end()
        if mark == '"':
            quoted = not quoted
            pieces += words.literal(mark, start)
        elif re.fullmatch(_GOES_ON, mark):
            script.check_continuation(mark, start)
        elif mark[0] == "^":
            pieces += words.literal(mark, start) if quoted else [Piece(mark[1], ((start, at),))]
        else:
            pieces += _substitute(script, part.span())
    return (*pieces, *words.literal(text[at:end], at))


def _substitute(script: Script, span: Span) -> Word:
    written = script.text[slice(*span)].lower()
    name = written.strip("%!")
    if written == "%~dp0":
        return (Piece(".\\", (span,)),)
    if written.startswith("%%"):
        return script.computed(span, f"the loop around line {script.line(span[0])}")
    if ":" in name or name in _CHANGING:
        return script.computed(span)
    return script.get(name, span)


@attrs.define
class _Reader:
    """Goes through the text once. A jump ahead takes the variables along to its label."""

    script: Script
    at: int = 0
    jumps: dict[str, list[tuple[dict[str, Word], int]]] = attrs.field(factory=dict)
    """By label, the variables at each jump to it, and where that jump is."""
    is_reached: bool = True

    def take(self, pattern: str) -> re.Match[str] | None:
        """The next thing in the line, if it matches."""
        blank = rf"(?>(?:[ \t\ufeff\xa0]|{_GOES_ON})*)"
        match = re.compile(rf"{blank}(?:{pattern})", re.I).match(self.script.text, self.at)
        if match:
            self.at = match.end()
        return match

    def block(self, is_inner: bool) -> None:
        while not self.take(r"\s*+(?:\)|\Z)" if is_inner else r"\s*+\Z"):
            if self.take(r"\s++|\)"):
                continue
            if label := self.take(r":([^\s:]*+)[^\r\n]*+"):
                self.arrive(label[1].lower())
                continue
            with self.script.branch(self.is_reached, self.at):
                self.line(is_inner)

    def arrive(self, label: str) -> None:
        for variables, at in self.jumps.pop(label, []):
            if self.is_reached:
                self.script.merge(variables, at)
            else:
                self.script.variables, self.is_reached = variables, True

    def line(self, is_inner: bool) -> None:
        self.statement(is_inner)
        while operator := self.take(r"(\|\||&&?|\|)"):
            with self.script.branch(operator[1] != "||", self.at):
                self.statement(is_inner)

    def statement(self, is_inner: bool) -> None:
        start = self.at
        self.script.spend(30, start)
        if self.take(r"@?rem\b[^\r\n]*+|::[^\r\n]*+"):
            return
        if self.take(r"@?\("):
            self.block(is_inner=True)
        elif self.take(r"@?if\b"):
            holds = self.condition()
            with self.script.branch(holds, start):
                self.line(is_inner)
            if self.take(r"else\b"):
                with self.script.branch(negated(holds), start):
                    self.line(is_inner)
        elif self.take(r"@?for\b[^\r\n]*?\)[ \t]*+do\b"):
            with self.script.branch(None, start):
                self.line(is_inner)
        else:
            ends = r"&|\r\n)" if is_inner else r"&|\r\n"
            rest = self.take(rf'@?((?>(?:{_QUOTED}|{_GOES_ON}|\^.|[<>]&|[^{ends}"])*))')
            if rest and self.script.runs is not False:
                self.simple(rest.start(1), rest[1])

    def condition(self) -> Truth:
        ignores_case, is_negated = self.take("/i"), self.take(r"not\b")
        holds = None
        if defined := self.take(r"defined[ \t]+([\w.-]+)"):
            value = self.script.tested(self.script.get(defined[1].lower(), defined.span(1)))
            holds = None if value is None else bool(value)
        elif not self.take(rf"(?:exist|errorlevel)[ \t]+{_OPERAND}") and (
            test := self.take(_COMPARISON)
        ):
            left, right = (self.script.tested(_expand(self.script, test.span(n))) for n in (1, 3))
            if left is not None and right is not None:
                sides = (left.lower(), right.lower()) if ignores_case else (left, right)
                holds = compare(sides[0], _OPERATORS.get(test[2].lower(), "ge"), sides[1])
        return negated(holds) if is_negated else holds

    def simple(self, start: int, written: str) -> None:
        script = self.script
        if setting := re.match(r'set[ \t]+(/[ap][ \t]*)?("?)([\w.-]+)[^=]?=', written, re.I):
            last = written.rfind('"') if setting[2] else -1
            span = start + setting.end(), start + (last if last >= setting.end() else len(written))
            value = _expand(script, span)
            if setting[1] and not words.text_of(value).strip().isdigit():
                value = script.computed(span, f"the `set` in line {script.line(start)}")
            script.set(setting[3].lower(), value)
            return
        # Output that is sent elsewhere, and a mark that continues into nothing, are no words.
        kept = re.match(rf'(?>(?:{_QUOTED}|(?!{_GOES_ON}\s*\Z|(?<=\s)\d>)[^<>"])*)', written)
        end = start + len(kept[0].rstrip() if kept else "")
        command = words.split_at_spaces(_expand(script, (start, end)), '"')
        name, target, *_ = (*(words.text_of(word).lower() for word in command[:2]), "", "")
        if name in ("goto", "goto:eof", "exit") or (name == "call" and target.startswith(":")):
            self.jumps.setdefault(target.lstrip(":"), []).append((script.snapshot(start), start))
            stops_for_good = name == "goto" or (name != "call" and not script.taken_as_unset)
            if script.runs and stops_for_good:
                self.is_reached = False
        elif name == "call" and target.endswith((".bat", ".cmd")):
            script.include(command[1], read, end)
        else:
            script.run(command, end)
