"""Following a PowerShell script: its variables, lists of arguments, and conditions on them."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from placement.formats.shells import words
from placement.formats.shells.script import Script, Truth, both, compare, either, negated
from placement.formats.shells.words import BREAK, Piece, Word

_VARIABLE = r"\$(?:\{[^}]*+\}|(?:(?:env|script|global):)?\w++)"
_TOKEN = re.compile(
    r"(?P<blank>[ \t\ufeff\xa0]+|\x1b\[[\d;]*m|<\#.*?(?:\#>|\Z)|\#[^\r\n]*|`[ \t]*+(?:\r\n?|\n|\Z))"
    r"|(?P<end>\r\n?|\n|;|&&|\|\|?)"
    r"""|(?P<string>@".*?(?:\n"@|\Z)|@'.*?(?:\n'@|\Z)|'(?>(?:[^']|'')*)'"""
    r"""|"(?>(?:`.|\$\([^()\r\n]*+\)|""|[^"`])*)")"""
    r"|(?P<open>[@$]?\(|@?\{|\[)|(?P<close>[)}\]])"
    rf"|(?P<variable>{_VARIABLE}|@\w+)"
    r"""|(?P<word>\+=|[,=+!&]|\d?>+(?:&\d)?|(?>(?:`[^\s]|[^\s;|(){}\[\],=+$"'`>])+)|[^"'])""",
    re.DOTALL | re.IGNORECASE,
)
_IN_STRING = re.compile(rf'`.|""|\$\([^()\r\n]*+\)|{_VARIABLE}', re.DOTALL | re.IGNORECASE)
_BUILT_IN = {"true": "True", "false": "False", "psscriptroot": ".", "pwd": ".", "home": "~"}
_OF_THE_SYSTEM = r"lastexitcode|is(windows|linux|macos)|env:os|_"
_LOOPS = ("foreach", "for", "while", "do", "switch")


class _Node(NamedTuple):
    """A token, or a pair of brackets with what is between them."""

    kind: str
    text: str
    """In lower case. For brackets, the opening one."""
    start: int
    end: int
    inside: Sequence[_Node] = ()


Nodes = Sequence[_Node]


def read(script: Script) -> None:
    for name, value in _BUILT_IN.items():
        script.set(name, (Piece(value),))
    script.set("null", ())
    _Reader(script).block(_parse(script, 0)[0])


def _parse(script: Script, at: int, opener: re.Match[str] | None = None) -> tuple[Nodes, int]:
    """The nodes up to the bracket that closes `opener`, and where that ends."""
    nodes: list[_Node] = []
    while at < len(script.text):
        script.spend(1, at)
        if not (token := _TOKEN.match(script.text, at)):
            raise script.error(at, f"this {script.text[at]} is never closed.")
        kind, at = str(token.lastgroup), token.end()
        if kind == "close" and opener:
            return nodes, at
        if kind == "open":
            with script.nested(at):
                inside, at = _parse(script, at, token)
            nodes.append(_Node("brackets", token[0], token.start(), at, inside))
        elif kind != "blank":
            nodes.append(_Node(kind, token[0].lower(), *token.span()))
        elif token[0].startswith("`"):
            script.check_continuation(token[0], token.start())
    if opener:
        raise script.error(opener.start(), f"this {opener[0]} is never closed.")
    return nodes, at


def _split(nodes: Nodes, is_between: Callable[[_Node], bool]) -> list[Nodes]:
    return [list(group) for between, group in itertools.groupby(nodes, is_between) if not between]


def _statements(nodes: Nodes) -> list[Nodes]:
    statements: list[list[_Node]] = []
    for part in _split(nodes, lambda node: node.kind == "end"):
        goes_on = part[0].text in ("elseif", "else", "catch", "finally", "{")
        if statements and (goes_on or statements[-1][-1].text in (",", "+", "=", "-or", "-and")):
            statements[-1] += part
        else:
            statements.append(list(part))
    return list(statements)


def _name(variable: str) -> str:
    return re.sub(r"^(script|global):", "", variable.lower().strip("$@{}"))


def _is_array(value: Word) -> bool:
    return bool(value) and value[0].splits


@attrs.define
class _Reader:
    """Goes through the statements once, and through a function's whenever it is called."""

    script: Script
    functions: dict[str, Nodes] = attrs.field(factory=dict)
    has_ended: bool = False

    def block(self, nodes: Nodes) -> None:
        for statement in _statements(nodes):
            if self.script.runs is not False and not self.has_ended:
                self.script.spend(len(statement), statement[0].start)
                self.statement(statement)

    def statement(self, nodes: Nodes) -> None:
        first, script = nodes[0], self.script
        bodies = [node for node in nodes if node.text == "{"]
        if first.text == "if":
            self.choose(nodes)
        elif first.text in _LOOPS and bodies:
            self.loop(nodes, bodies[0])
        elif first.text == "function" and nodes[1:]:
            self.functions[nodes[1].text] = nodes[2:]
        elif first.text == "try" and bodies:
            self.block(bodies[0].inside)
        elif first.text == "param":
            for parameter in _split(nodes[-1].inside, lambda node: node.text == ","):
                self.assign([node for node in parameter if node.kind != "end"])
        elif first.text == "exit":
            self.has_ended = bool(script.runs) and not script.taken_as_unset
        elif not self.assign(nodes):
            self.command(nodes)

    def choose(self, nodes: Nodes) -> None:
        remaining: Truth = True
        holds: Truth = True
        for index, node in enumerate(nodes):
            if node.text == "(":
                holds = remaining is not False and self.truth(node.inside)
            elif node.text == "{":
                with self.script.branch(both(remaining, holds), nodes[0].start):
                    self.block(node.inside)
                remaining, holds = both(remaining, negated(holds)), True
            elif node.text not in ("if", "elseif", "else"):
                with self.script.nested(node.start):
                    self.statement(nodes[index:])
                return

    def loop(self, nodes: Nodes, body: _Node) -> None:
        script, at = self.script, nodes[0].start
        header = nodes[1].inside
        if nodes[0].text in ("for", "foreach") and header:
            what = f"the loop in line {script.line(at)}"
            script.set(_name(header[0].text), script.computed((at, at), what))
        cases = [node for node in body.inside if node.text == "{"]
        for each in cases if nodes[0].text == "switch" else [body]:
            with script.branch(None, at):
                self.block(each.inside)

    def assign(self, nodes: Nodes) -> bool:
        """Carry out `$x = 1`, `$x += 1` or `$x.Add(1)`, and return whether it was one of them."""
        nodes = list(itertools.dropwhile(lambda node: node.text == "[", nodes))
        if [node.text for node in nodes[:2]] == ["$null", "="]:
            nodes = nodes[2:]
        if len(nodes) < 3 or nodes[0].kind != "variable":
            return False
        name, how = _name(nodes[0].text), nodes[1].text
        before = self.script.variables.get(name, ())
        self.script.spend(len(before) // 16, nodes[0].start)
        if how == "=":
            self.script.set(name, self.value(nodes[2:]))
        elif how == "+=":
            self.script.set(name, self.added(before, self.value(nodes[2:]), nodes))
        elif how in (".add", ".addrange"):
            self.script.set(name, (*before, BREAK, *self.value(nodes[2].inside)))
        else:
            return False
        return True

    def command(self, nodes: Nodes) -> None:
        script, name = self.script, nodes[0].text
        nodes = list(itertools.takewhile(lambda n: not re.fullmatch(r"\d?>+(&\d)?", n.text), nodes))
        command = self.arguments(nodes[1:] if name in ("&", ".") else nodes)
        if not command:
            return
        if name == ".":
            script.include(command[0], read, nodes[0].start)
        elif name in ("invoke-expression", "iex"):
            command = words.split_at_spaces(p for word in command[1:] for p in (*word, BREAK))
        elif name in self.functions:
            self.call(self.functions[name], nodes[0])
        script.run(command, nodes[-1].end)

    def call(self, function: Nodes, call: _Node) -> None:
        """Its parameters are not worked out, and what it sets stays inside it."""
        script = self.script
        outside = script.snapshot(call.start)
        body = _statements(function[-1].inside) if function else []
        declared = [nodes[-1] for nodes in body if nodes[0].text == "param"]
        for node in [node for group in (*function[:-1], *declared) for node in group.inside]:
            if node.kind == "variable":
                what = f"the call in line {script.line(call.start)}"
                script.set(_name(node.text), script.computed((node.start, node.end), what))
        with script.branch(None, call.start):
            for nodes in body:
                if nodes[0].text != "param":
                    self.block(nodes)
        script.variables = outside

    def arguments(self, nodes: Nodes) -> list[Word]:
        """What is written without a space is one argument, unless it is an array."""
        pieces: list[Piece] = []
        for index, node in enumerate(nodes):
            if index and node.start > nodes[index - 1].end:
                pieces.append(BREAK)
            if node.kind == "word" or node.text == "[":
                pieces += words.literal(self.script.text[node.start : node.end], node.start)
            elif node.kind == "variable" and node is not nodes[-1] and _is_member(nodes, index):
                pieces += self.script.computed((node.start, nodes[index + 1].end))
            else:
                pieces += self.operand(node)
        return [word for word in words.split(pieces) if words.text_of(word)]

    def value(self, nodes: Nodes) -> Word:
        statements = _statements(nodes)
        if len(statements) != 1:
            return tuple(piece for each in statements for piece in (BREAK, *self.value(each)))
        nodes = statements[0]
        span = nodes[0].start, nodes[-1].end
        if len(nodes) == 1:
            return self.operand(nodes[0])
        if [node.text for node in nodes] == ["if", "(", "{", "else", "{"]:
            holds = self.truth(nodes[1].inside)
            chosen = nodes[2 if holds else 4]
            return self.script.computed(span) if holds is None else self.value(chosen.inside)
        if len(terms := _split(nodes, lambda node: node.text == "+")) > 1:
            total = self.value(terms[0])
            for term in terms[1:]:
                total = self.added(total, self.value(term), nodes)
            return total
        if len(items := _split(nodes, lambda node: node.text == ",")) > 1:
            return tuple(piece for item in items for piece in (BREAK, *self.value(item)))
        written = self.script.text[slice(*span)].lower()
        if re.fullmatch(r"(new-object )?\S*collections\.(arraylist|generic\.list)\S*", written):
            return (BREAK,)
        if nodes[0].text == "[" and len(nodes) == 2:
            return self.operand(nodes[1])
        if nodes[0].text == "join-path" and len(parts := self.arguments(nodes[1:])) == 2:
            return (*parts[0], Piece("/"), *parts[1])
        if nodes[1].text == "-join" and written.endswith(('" "', "' '")):
            return tuple(piece._replace(splits=False) for piece in self.operand(nodes[0]))
        return self.script.computed(span)

    def added(self, left: Word, right: Word, nodes: Nodes) -> Word:
        self.script.spend(len(left) // 16, nodes[0].start)
        if _is_array(left):
            return (*left, BREAK, *right)
        if words.text_of(left).isdigit() and left[0].text:
            return self.script.computed((nodes[0].start, nodes[-1].end))
        return left + right

    def operand(self, node: _Node) -> Word:
        script, span = self.script, (node.start, node.end)
        if node.kind == "variable":
            return self.variable(node.text, span)
        if node.kind == "string":
            return self.string(node)
        if node.text in ("(", "$(", "@("):
            value = self.value(node.inside)
            return (BREAK, *value) if node.text == "@(" else value
        if re.fullmatch(r"-?[\d.]+(e-?\d+)?", node.text):
            return words.literal(node.text, node.start)
        return script.computed(span)

    def variable(self, written: str, span: tuple[int, int]) -> Word:
        if re.fullmatch(_OF_THE_SYSTEM, _name(written)):
            return self.script.computed(span)
        return self.script.get(_name(written), span)

    def string(self, node: _Node) -> Word:
        text, width = self.script.text, 2 if node.text[0] == "@" else 1
        at, end = node.start + width, node.end - width
        pieces = [words.quotation_mark(node.start)]
        while node.text[width - 1] == '"' and (part := _IN_STRING.search(text, at, end)):
            pieces += words.literal(text[at : part.start()], at)
            mark, at = part[0], part.end()
            if not mark.startswith("$"):
                pieces.append(Piece(mark[1], (part.span(),)))
            elif re.fullmatch(rf"{_VARIABLE}|\$\({_VARIABLE}\)", mark, re.IGNORECASE):
                value = self.variable(mark.strip("$()"), part.span())
                pieces += [piece._replace(splits=False) for piece in value]
            else:
                pieces += self.script.computed(part.span())
        return (*pieces, *words.literal(text[at:end], at), words.quotation_mark(node.end - 1))

    def truth(self, nodes: Nodes) -> Truth:
        """`-and` and `-or` have the same rank, and go from left to right."""
        result: Truth = True
        combine = both
        term: list[_Node] = []
        for node in [*nodes, _Node("word", "-and", 0, 0)]:
            if node.text in ("-and", "-or"):
                result = combine(result, self.comparison(term))
                combine, term = both if node.text == "-and" else either, []
            elif node.kind != "end":
                term.append(node)
        return result

    def comparison(self, nodes: Nodes) -> Truth:
        if len(nodes) == 2 and nodes[0].text in ("-not", "!"):
            return negated(self.comparison(nodes[1:]))
        if len(nodes) == 1 and nodes[0].text == "(":
            return self.truth(nodes[0].inside)
        if len(nodes) not in (1, 3):
            return None
        values = [self.operand(node) for node in nodes[::2]]
        texts = [self.script.tested(value) for value in values]
        if None in texts:
            return None
        left, right = str(texts[0]).lower(), str(texts[-1]).lower()
        if len(nodes) == 1:
            is_string = any(not piece.text for piece in values[0])
            return bool(left) if is_string else left.strip() not in ("", "0", "0.0", "false")
        how = re.sub(r"^-[ic]?(?=eq|ne|[lg][te]|like|not|in)", "", nodes[1].text)
        if how in ("like", "notlike"):
            return fnmatch.fnmatchcase(left, right) == (how == "like")
        if how in ("in", "notin"):
            return (left in right.split()) == (how == "in")
        numbers = {"true": "1", "false": "0"}
        return compare(numbers.get(left, left), how, numbers.get(right, right))


def _is_member(nodes: Nodes, index: int) -> bool:
    """`$config.rank`, at the start of an argument. Within one, `.rank` is text."""
    node, following = nodes[index], nodes[index + 1]
    is_first = index == 0 or nodes[index - 1].end < node.start
    return is_first and following.start == node.end and following.text.startswith(".")
