"""Following a script for sh or bash. `shlex` would lose where each word is, and its variables."""

from __future__ import annotations

import fnmatch
import re
from typing import NamedTuple

import attrs

from placement.formats.shells import words
from placement.formats.shells.script import Script, Truth, both, compare, either, negated
from placement.formats.shells.words import BREAK, Piece, Span, Word

_BLANK = re.compile(r"[ \t\ufeff\xa0]+|#[^\r\n]*|(\\[ \t]*(?:\r\n?|\n|\Z))")
_OPERATOR = re.compile(r"\r\n?|\n|&&|\|\||;;&?|\d*<<[<-]?|&>>?|\d*[<>]+[&|]?|\|&|[;&|()]")
_PLAIN = re.compile(r"""(?>(?:[^ \t\xa0\r\n;&|()<>\\"'`$]|\\(?![ \t]*(?:[\r\n]|\Z)).)+)""")
_INNER = re.compile(r"""\\.|\$[({]|["'`(){}]""", re.DOTALL)
_PART = re.compile(r"""\\[ \t]*(?:\r\n?|\n)|\\.|["'`]|\$(?:[({]|[A-Za-z_]\w*|[\d@*#?!$])""")
_PARAMETER = re.compile(r"\$\{(\w+|[@*])(\[[@*]\])?(?:(:?[-=+?])|%/\}$|\}$)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=")
_CLOSERS = {"$(": ")", "${": "}", "(": ")", "{": "}", '"': '"', "'": "'", "`": "`"}
_SEPARATORS = ("\n", ";", "&", "|", "|&")
_ENDS = (*_SEPARATORS, "&&", "||", ";;", ";;&", ")", "")
_DECLARES = ("export", "local", "declare", "readonly", "typeset")


class _Token(NamedTuple):
    text: str
    start: int
    end: int


def read(script: Script) -> None:
    for name, value in (("HOME", "~"), ("PWD", "."), ("#", "0")):
        script.set(name, (Piece(value),))
    _Reader(script, _tokens(script)).block("")


def _tokens(script: Script) -> list[_Token]:
    """Words as they are written, and operators. The text of here-documents is left out."""
    text, at = script.text, 0
    tokens: list[_Token] = []
    documents = []
    while at < len(text):
        script.spend(1, at)
        if blank := _BLANK.match(text, at):
            script.check_continuation(blank[1] or "", at)
            at = blank.end()
        elif not (operator := _OPERATOR.match(text, at)):
            end = _word_end(script, at)
            if tokens and tokens[-1].text in ("<<", "<<-"):
                documents.append(re.escape(text[at:end].strip("\"'\\")))
            tokens.append(_Token(text[at:end], at, end))
            at = end
        elif operator[0].isspace():
            tokens.append(_Token("\n", *operator.span()))
            at = operator.end()
            while documents:
                last = re.compile(rf"^[ \t]*{documents.pop(0)}[ \t\r]*$", re.M).search(text, at)
                at = last.end() if last else len(text)
        else:
            tokens.append(_Token(operator[0], *operator.span()))
            at = operator.end()
    return [*tokens, _Token("", at, at)]


def _word_end(script: Script, at: int) -> int:
    text = script.text
    while True:
        if plain := _PLAIN.match(text, at):
            at = plain.end()
        elif text.startswith(("$(", "${", '"', "'", "`"), at):
            at = _closed(script, at)
        elif text.startswith("$", at):
            at += 1
        else:
            return at


def _closed(script: Script, start: int) -> int:
    """The end of the quotation or substitution that opens at `start`."""
    text = script.text
    opener = text[start : start + 2] if text[start] == "$" else text[start]
    at = start + len(opener)
    if opener == "'" and (end := text.find("'", at)) >= 0:
        return end + 1
    inner = ("$(", "${", "`") if opener == '"' else ("$(", "${", '"', "'", opener[-1])
    with script.nested(start):
        while opener != "'" and (mark := _INNER.search(text, at)):
            if mark[0] == _CLOSERS[opener]:
                return mark.end()
            is_inner = opener != "`" and mark[0] in inner
            at = _closed(script, mark.start()) if is_inner else mark.end()
    raise script.error(start, f"this {opener} is never closed.")


def _expand(script: Script, span: Span, splits: bool = True, quoted: bool = False) -> Word:
    """The pieces of a word. With `splits`, a variable outside quotes may hold several words."""
    text, (at, end) = script.text, span
    pieces: list[Piece] = []
    while part := _PART.search(text, at, end):
        pieces += words.literal(text[at : part.start()], at)
        mark, start, at = part[0], part.start(), part.end()
        if mark[0] == "\\":
            if quoted and mark[1] not in '"$`\\\r\n':
                pieces += words.literal(mark, start)
            elif not mark.endswith(("\r", "\n")):
                pieces.append(Piece(mark[1], ((start, at),)))
        elif mark == "'" and quoted:
            pieces += words.literal(mark, start)
        elif mark in ('"', "'"):
            at = _closed(script, start)
            inside = words.literal(text[start + 1 : at - 1], start + 1)
            if mark == '"':
                inside = _expand(script, (start + 1, at - 1), splits=False, quoted=True)
            is_array = not inside and at - start > 2 and "@" in text[start:at]
            if is_array or (inside and inside[0].splits):
                pieces += inside
            else:
                pieces += [words.quotation_mark(start), *inside, words.quotation_mark(at - 1)]
        else:
            at = _closed(script, start) if mark in _CLOSERS else at
            value = _substitute(script, (start, at))
            if splits:
                value = tuple(p._replace(splits=p.text.isspace()) for p in value)
            pieces += value
    return (*pieces, *words.literal(text[at:end], at))


def _substitute(script: Script, span: Span) -> Word:
    written = script.text[slice(*span)]
    if written in ("$?", "$!", "$$", "$0") or written.startswith(("$(", "`")):
        return script.computed(span)
    if not written.startswith("${"):
        return script.get(written[1:].replace("*", "@"), span)
    if not (parameter := _PARAMETER.match(written)):
        return script.computed(span)
    name, how = parameter[1], parameter[3]
    value = script.get(name, span)
    if not how or how.endswith("?"):
        return value
    text = script.tested(value) if name in script.variables or not script.unread else ""
    if text is None:
        return script.computed(span) if how.endswith("+") else value
    is_set = bool(text) if how.startswith(":") else name in script.variables
    if is_set != how.endswith("+"):
        return value if is_set else ()
    with script.nested(span[0]):
        other = _expand(script, (span[0] + parameter.end(), span[1] - 1), splits=False)
    other = tuple(piece._replace(spans=(span, *piece.spans)) for piece in other if piece.text)
    if how.endswith("="):
        script.set(name, other)
    return other


@attrs.define
class _Reader:
    """Goes through the tokens once, and through a function's again whenever it is called."""

    script: Script
    tokens: list[_Token]
    index: int = 0
    functions: dict[str, int] = attrs.field(factory=dict)
    is_testing: bool = False
    """Whether a command's status is asked for. Elsewhere, every command is taken to succeed."""
    status: Truth = True

    @property
    def token(self) -> _Token:
        return self.tokens[self.index]

    def take(self) -> _Token:
        token = self.token
        self.script.spend(1, token.start)
        self.index = min(self.index + 1, len(self.tokens) - 1)
        return token

    def take_until(self, *ends: str) -> list[_Token]:
        """The token that ends them is taken too, and not returned."""
        tokens = []
        while (token := self.take()).text not in (*ends, ""):
            tokens.append(token)
        return tokens

    def skip(self, *texts: str) -> None:
        while self.token.text in texts:
            self.take()

    def block(self, *ends: str) -> str:
        """Read statements up to one of these words, and return it."""
        self.skip(*_SEPARATORS)
        while self.token.text not in (*ends, ""):
            self.status = self.command()
            while self.token.text in ("&&", "||"):
                operator, left = self.take(), self.status
                self.skip("\n")
                is_and = operator.text == "&&"
                with self.script.branch(left if is_and else negated(left), operator.start):
                    right = self.command()
                self.status = both(left, right) if is_and else either(left, right)
            self.skip(*_SEPARATORS)
        return self.take().text

    def condition(self, end: str) -> Truth:
        was_testing, self.is_testing = self.is_testing, True
        self.block(end)
        self.is_testing = was_testing
        return self.status

    def command(self) -> Truth:
        first = self.token
        following = [token.text for token in self.tokens[self.index + 1 : self.index + 3]]
        is_compound = first.text in ("if", "case", "for", "select", "while", "until", "!", "{", "(")
        is_name = not (is_compound or first.text.endswith("="))
        if first.text == "function" or (is_name and following == ["(", ")"]):
            self.define()
        elif first.text in ("[", "[[", "test"):
            return self.test()
        elif is_compound:
            with self.script.nested(first.start):
                return self.compound(self.take())
        elif first.text in _ENDS:
            self.take()
        else:
            return self.simple()
        return True

    def compound(self, first: _Token) -> Truth:
        if first.text == "!":
            return negated(self.command())
        if first.text == "if":
            self.choose(first)
        elif first.text == "case":
            self.match(first)
        elif first.text in ("{", "("):
            self.block(_CLOSERS[first.text])
            return self.status
        else:
            self.loop(first)
        return True

    def choose(self, first: _Token) -> None:
        remaining: Truth = True
        keyword = "if"
        while keyword in ("if", "elif", "else"):
            holds = True if keyword == "else" else self.condition("then")
            with self.script.branch(both(remaining, holds), first.start):
                keyword = self.block("elif", "else", "fi")
            remaining = both(remaining, negated(holds))

    def match(self, first: _Token) -> None:
        subject = self.tested(self.take())
        self.take_until("in")
        self.skip("\n")
        remaining: Truth = True
        while self.token.text not in ("esac", ""):
            patterns = [self.tested(token) or "" for token in self.take_until(")")]
            holds = None if subject is None else any(_matches(subject, p) for p in patterns)
            with self.script.branch(both(remaining, holds), first.start):
                if self.block(";;", ";;&", "esac") == "esac":
                    return
            remaining = both(remaining, negated(holds))
            self.skip("\n")
        self.take()

    def loop(self, first: _Token) -> None:
        runs: Truth = None
        if first.text in ("for", "select"):
            name, *header = self.take_until("do") or [first]
            items = self.words([token for token in header[1:] if token.text not in _SEPARATORS])
            what = f"the loop in line {self.script.line(first.start)}"
            value = self.script.computed((name.start, name.end), what)
            if len(items) == 1 and "*" not in words.text_of(items[0]):
                value = tuple(piece for piece in items[0] if piece.text)
            self.script.set(name.text, value)
        elif self.condition("do") is (first.text == "until"):
            runs = False
        with self.script.branch(runs, first.start):
            self.block("done")

    def define(self) -> None:
        self.skip("function")
        name = self.take()
        self.skip("(", ")", "\n")
        self.functions[name.text] = self.index
        with self.script.branch(False, name.start):
            self.command()

    def call(self, name: str, arguments: list[Word]) -> None:
        script, back = self.script, self.index
        outer = {key: value for key, value in script.variables.items() if _is_argument(key)}
        inner = {str(n): tuple(p for p in word if p.text) for n, word in enumerate(arguments, 1)}
        inner["@"] = tuple(piece for word in arguments for piece in (BREAK, *word))
        inner["#"] = (Piece(str(len(arguments))),)
        self.set_arguments(inner)
        self.index = self.functions[name]
        with script.nested(self.token.start):
            self.command()
        self.index = back
        self.set_arguments(outer)

    def set_arguments(self, arguments: dict[str, Word]) -> None:
        variables = self.script.snapshot(self.token.start)
        self.script.variables = {k: v for k, v in variables.items() if not _is_argument(k)}
        self.script.variables |= arguments

    def test(self) -> Truth:
        first = self.take()
        if first.text == "test":
            tokens = self.take_until(*_ENDS)
            self.index -= bool(self.token.text)
        else:
            tokens = self.take_until("]", "\n") if first.text == "[" else self.take_until("]]")
        result: Truth = False
        holds: Truth = True
        terms: list[str | None] = []
        for token in [*tokens, _Token("||", 0, 0)]:
            if token.text in ("&&", "-a", "||", "-o"):
                holds, terms = both(holds, _holds(terms)), []
            else:
                terms.append(self.tested(token))
            if token.text in ("||", "-o"):
                result, holds = either(result, holds), True
        return None if any(token.text == "(" for token in tokens) else result

    def tested(self, token: _Token) -> str | None:
        return self.script.tested(_expand(self.script, (token.start, token.end), splits=False))

    def words(self, tokens: list[_Token]) -> list[Word]:
        expanded = [_expand(self.script, (token.start, token.end)) for token in tokens]
        return [word for pieces in expanded for word in words.split(pieces)]

    def simple(self) -> Truth:
        tokens: list[_Token] = []
        while self.token.text not in _ENDS:
            token = self.take()
            assignment = _ASSIGNMENT.match(token.text)
            if re.match(r"\d*[<>]|&>", token.text):
                self.take()
            elif assignment and (not tokens or tokens[0].text in (*_DECLARES, "env")):
                self.assign(token, assignment)
            elif token.text == "(":
                self.take_until(")")
            else:
                tokens.append(token)
        if not tokens or self.script.runs is False:
            return True
        return self.execute(self.words(tokens), tokens[-1].end)

    def assign(self, token: _Token, assignment: re.Match[str]) -> None:
        script, (name, appends) = self.script, assignment.groups()
        if self.token.text == "(" and self.token.start == token.end:
            items = [item for item in self.take_until(")")[1:] if item.text != "\n"]
            value = tuple(piece for word in self.words(items) for piece in (BREAK, *word))
        else:
            pieces = _expand(script, (token.start + assignment.end(), token.end), splits=False)
            value = tuple(piece._replace(splits=False) for piece in pieces if piece.text)
        before = script.variables.get(name, ()) if appends else ()
        script.spend(len(before) // 16, token.start)
        script.set(name, before + value)

    def execute(self, command: list[Word], end: int) -> Truth:
        script, name = self.script, words.text_of(command[0]) if command else ""
        if name in ("true", "false", "getopts") and not words.doubt_of(command[0]):
            return name == "true"
        if name == "exit" and script.runs and not self.script.taken_as_unset:
            self.index = len(self.tokens) - 1
        elif name in ("source", ".") and command[1:]:
            script.include(command[1], read, end)
        elif name in ("read", "mapfile"):
            for word in command[1:]:
                what = f"what is typed at line {script.line(end)}"
                script.set(words.text_of(word), script.computed((end, end), what))
        elif name == "unset":
            for word in command[1:]:
                script.set(words.text_of(word), ())
        elif name == "eval":
            script.run(words.split_at_spaces(p for w in command[1:] for p in (*w, BREAK)), end)
        elif name in self.functions:
            self.call(name, command[1:])
        else:
            script.run(command, end)
        return None if self.is_testing else True


def _is_argument(name: str) -> bool:
    return name.isdigit() or name in ("@", "#")


def _matches(text: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(text, pattern)


def _holds(terms: list[str | None]) -> Truth:
    """One comparison of `test`."""
    match terms:
        case ["!", *rest] if rest and rest[0] != "!":
            return negated(_holds(rest))
        case [str(text)] | ["-n", str(text)]:
            return bool(text)
        case ["-z", str(text)]:
            return not text
        case [str(left), "=" | "==" | "!=" as how, str(right)]:
            return _matches(left, right) == (how != "!=")
        case [str(left), str(how), str(right)] if re.fullmatch("-(eq|ne|[lg][te])", how):
            return compare(left, how[1:], right)
    return None
