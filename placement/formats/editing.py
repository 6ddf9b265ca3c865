"""Setting some keys of a YAML, JSON or TOML file, and leaving every other byte as it is."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from placement.formats import files
from placement.formats.position import KeyPath

Replacement = tuple[tuple[int, int], str]
"""A start and an end in a text, and what takes their place."""


def with_values(path: Path, content: bytes, values: Mapping[KeyPath, Any]) -> bytes:
    """`content` is that of a file which `files.parse` has accepted. Missing sections are added."""
    encoding = "utf-8" if files.is_toml(path) else yaml.reader.Reader(content).encoding or "utf-8"
    text = content.decode(encoding)
    if files.is_toml(path):
        return _in_toml(text, values).encode(encoding)
    for keys, value in values.items():
        text = replaced(text, [_in_yaml(text, keys, value, path.suffix.lower() == ".json")])
    return text.encode(encoding)


def replaced(text: str, replacements: Iterable[Replacement]) -> str:
    """Those that start at one place keep their order. One that is given twice is made once."""
    parts, at = [], 0
    for (start, end), new in sorted(dict.fromkeys(replacements), key=lambda each: each[0]):
        parts += [text[at:start], new]
        at = max(at, end)
    return "".join([*parts, text[at:]])


def line_ending(text: str) -> str:
    first = re.search(r"\r\n?|\n", text)
    return first[0] if first else "\n"


def _in_toml(text: str, values: Mapping[KeyPath, Any]) -> str:
    import tomlkit

    body = text.removeprefix("\ufeff")
    document = tomlkit.parse(body)
    for (*sections, key), value in values.items():
        table: Any = document
        for name in sections:
            table = table[name] if isinstance(name, int) else table.setdefault(name, {})
        table[key] = value
    edited = tomlkit.dumps(document)
    if line_ending(text) == "\r\n":  # tomlkit ends the lines that it adds with LF.
        edited = re.sub(r"(?<!\r)\n", "\r\n", edited)
    return text.removesuffix(body) + edited


def _in_yaml(text: str, keys: KeyPath, value: Any, is_json: bool) -> Replacement:
    """JSON is YAML too, whose parser tells where each node is."""
    node: Any = yaml.compose(text.replace("\t", " ") if is_json else text, yaml.SafeLoader)
    for depth, key in enumerate(keys):
        if isinstance(node, yaml.SequenceNode) and isinstance(key, int):
            node = node.value[key]
        elif not isinstance(node, yaml.MappingNode):
            value = _nested(keys[depth:], value)
            break
        elif child := _child(node, key, inherits=depth + 1 < len(keys)):
            node = child
        else:
            name = json.dumps(key) if is_json else key
            return _added(text, node, f"{name}: {json.dumps(_nested(keys[depth + 1 :], value))}")
    start, end = node.start_mark.index, node.end_mark.index
    if anchor := re.match(r"&\S+\s+", text[start:end]):
        start += anchor.end()
    return (start, end), json.dumps(value) if end > start else f" {json.dumps(value)}"


def _child(mapping: yaml.MappingNode, key: str | int, inherits: bool) -> yaml.Node | None:
    """With `inherits`, a section that comes by `<<` counts too."""
    children: dict[str, yaml.Node] = {name.value: node for name, node in mapping.value}
    merged = children.get("<<")
    if key not in children and inherits and isinstance(merged, yaml.MappingNode):
        return _child(merged, key, inherits)
    return children.get(str(key))


def _nested(keys: Sequence[str | int], value: Any) -> Any:
    for key in reversed(keys):
        value = {key: value}
    return value


def _added(text: str, mapping: yaml.MappingNode, entry: str) -> Replacement:
    """Put an entry after the last one that holds a plain value, or else before the first."""
    if not mapping.value:
        return (mapping.end_mark.index - 1,) * 2, entry
    plain = [
        (key, node)
        for key, node in mapping.value
        if isinstance(node, yaml.ScalarNode) and node.end_mark.line == key.start_mark.line
    ]
    key, node = plain[-1] if plain else mapping.value[0]
    start, end = key.start_mark.index, node.end_mark.index
    indent = text[start - key.start_mark.column : start]
    is_own_line = key.start_mark.line > 0 and not indent.strip()
    if mapping.flow_style:
        between = f",{line_ending(text)}{indent}" if is_own_line else ", "
    else:
        between = line_ending(text) + " " * key.start_mark.column
        end += len(re.split(r"[\r\n]", text[end:], maxsplit=1)[0])
    return ((end, end), between + entry) if plain else ((start, start), entry + between)
