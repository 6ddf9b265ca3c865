"""Reading YAML, JSON and TOML as plain data, with line numbers and within limits."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import yaml

from placement.errors import PlanError, first_line, quote
from placement.formats import toml
from placement.formats.position import KeyPath
from placement.formats.slips import syntax_error

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_CHARACTERS = 4 * MAX_BYTES

_TAG = "tag:yaml.org,2002:"


def read_bytes(path: Path) -> bytes:
    """A file of settings, which may not be larger than the limit."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PlanError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise PlanError(f"{path}: larger than the limit of {MAX_BYTES // 1024} KiB.")
    return content


def read_file(path: Path) -> tuple[Any, dict[KeyPath, str]]:
    """Return a file's data, and `file:line` for each key in it. An empty file is refused."""
    return parse(path, read_bytes(path))


def parse(path: Path, content: bytes) -> tuple[Any, dict[KeyPath, str]]:
    if is_toml(path):
        data, origins = toml.parse(content, str(path), MAX_DEPTH)
        _check_limits(data, path)
        is_empty = not data
    else:
        if path.suffix.lower() == ".json":
            # JSON may be indented with tabs and YAML may not. No JSON string holds a raw tab.
            content = content.replace(b"\t", b" ")
        data, origins = read_text(content, str(path))
        is_empty = data is None
    if is_empty:
        raise PlanError(f"{path} is empty: it holds no setting.")
    return data, origins


def is_toml(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def _check_limits(data: Any, path: Path) -> None:
    level, values = [data], 1
    for _ in range(MAX_DEPTH + 1):
        tables = [list(item.values()) for item in level if isinstance(item, dict)]
        lists = [item for item in level if isinstance(item, list)]
        level = [value for group in tables + lists for value in group]
        values += len(level)
    if level or values > MAX_VALUES:
        raise PlanError(f"{path}: past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels.")


def read_text(content: bytes | str, label: str) -> tuple[Any, dict[KeyPath, str]]:
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        builder = _Builder(loader, label)
        return (None if root is None else builder.build(root, ())), builder.origins
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in cause:
            cause = "YAML does not allow a tab here. Use spaces"
        line = mark.line + 1 if mark else 1
        if isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError):
            raise syntax_error(content, label, line, cause) from None
        raise PlanError(f"{label}:{line}: {cause}.") from None
    except yaml.reader.ReaderError as error:
        line = len(f"{content[: error.position]!r}".split("\\n"))
        cause = "a control character" if error.encoding == "unicode" else "not UTF-8 text"
        raise PlanError(f"{label}:{line}: {cause}. Save the file as plain UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    """Read a model's config file."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise PlanError(f"{path}: cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise PlanError(f"{path}: not valid JSON: {first_line(error)}.") from None
    if not isinstance(data, dict):
        raise PlanError(f"{path}: expected a JSON object.")
    return data


def _refuse(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """Counts its depth, so that deep nesting is refused before Python's own limit is reached."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _refuse(f"nested deeper than the limit of {MAX_DEPTH}", self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_flow_scalar(self, style: str) -> None:
        try:
            super().fetch_flow_scalar(style)
        except (ValueError, OverflowError):
            problem = "this \\U escape is no character. Put a Windows path in single quotes"
            raise _refuse(problem, self.get_mark()) from None


class _Builder:
    """Turns nodes into data. Aliases are expanded, and count towards the limits."""

    def __init__(self, loader: _Loader, label: str) -> None:
        self.loader = loader
        self.label = label
        self.origins: dict[KeyPath, str] = {(): f"{label}:1"}
        self.values = 0
        self.characters = 0

    def build(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            limit = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise _refuse(f"expands past the limit of {limit}", node.start_mark)
        tag = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.MappingNode) and tag == "map":
            return self.mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode) and tag == "seq":
            return [self.build(item, (*path, i), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and tag in ("str", "timestamp", "value"):
            return self.text(node)
        if isinstance(node, yaml.ScalarNode) and tag in ("null", "bool", "int", "float"):
            return self.scalar(node, tag)
        raise _refuse(f"the tag {quote(tag)} is not allowed: a preset is data", node.start_mark)

    def text(self, node: yaml.ScalarNode) -> str:
        self.characters += len(node.value)
        if self.characters > MAX_CHARACTERS:
            limit = f"{MAX_CHARACTERS:,} characters"
            raise _refuse(f"expands past the limit of {limit}", node.start_mark)
        # JSON spells an emoji as two escapes, which YAML would leave as two surrogates.
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def scalar(self, node: yaml.ScalarNode, tag: str) -> Any:
        text = self.text(node)
        # YAML 1.1 would read `0512` as octal, `0x768` as hex and `16:9` as base 60.
        if tag in ("int", "float") and (":" in text or re.match(r"0\w", text)):
            return text
        try:
            return self.loader.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise _refuse(f"{quote(text)} is not a valid {tag}", node.start_mark) from None

    def mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        seen: set[str] = set()
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise _refuse("'<<' needs a mapping", key.start_mark)
                    merged = self.build(source, path, depth + 1) | merged
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise _refuse("a key must be a name", key.start_mark)
            name = self.text(key)
            if name in seen:
                raise _refuse(f"duplicate key {quote(name)}. Keep one", key.start_mark)
            self.origins[*path, name] = f"{self.label}:{key.start_mark.line + 1}"
            seen.add(name)
            # A heading whose lines are commented out says nothing. Only a written null removes.
            if value.tag != f"{_TAG}null" or value.value:
                own[name] = self.build(value, (*path, name), depth + 1)
        return merged | own
