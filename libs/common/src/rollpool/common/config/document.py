"""Turns YAML or JSON into mappings, lists, None and text, however an editor saved it.

Every scalar stays the text that was typed, and the schema alone gives it a type. So `off` is not
false, `010` is not eight, and `256` is the same with or without quotes.
"""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

MAX_FILE_BYTES = 2**20  # a thousand buckets take a fifth of this
MAX_VALUES = 100_000  # aliases let a few lines of YAML expand to billions
MAX_DEPTH = 32  # the schema is seven deep, and an alias can hold itself

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _TAG + name
    for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value", "merge")
}
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Unreadable(Exception):
    """Why a file is not a document. Whoever catches it adds the file's name."""


def read_document(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise Unreadable(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise Unreadable(f"is larger than {MAX_FILE_BYTES} bytes")
    return parse_document(_decode(raw))


def parse_document(text: str) -> Any:
    try:
        return _parse(text)
    except RecursionError:
        raise Unreadable(f"is nested more than {MAX_DEPTH} levels deep") from None


def _decode(raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return raw.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"line {line} is not {encoding.upper()}; save the file as UTF-8") from None


def _parse(text: str) -> Any:
    # JSON first: YAML forbids the tabs that JSON is often indented with.
    try:
        return json.loads(
            text, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_unique
        )
    except json.JSONDecodeError as error:
        json_problem = f"line {error.lineno}, column {error.colno}: {error.msg}"
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        if text.lstrip().startswith(("{", "[")):
            raise Unreadable(f"is not valid JSON: {json_problem}") from None
        raise Unreadable(f"is not valid YAML: {_yaml_problem(error, text)}") from None
    return None if root is None else _Expansion().value(root, 0)


def _yaml_problem(error: Exception, text: str) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return f"line {line} has the control character U+{error.character:04X}"
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return str(error)
    mark = error.problem_mark
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if text.lstrip().startswith(("//", "/*")):
        problem += " (a comment starts with #, and JSON has none)"
    elif "'\\t'" in problem:
        problem = "a tab, where YAML takes only spaces"
    elif "\u00a0" in text:
        line = text.count("\n", 0, text.index("\u00a0")) + 1
        problem += f" (line {line} has a no-break space, which YAML does not take for a space)"
    return f"line {mark.line + 1}, column {mark.column + 1}: {problem}"


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise Unreadable(f"has the key {key!r} twice in one object")
        mapping[key] = value
    return mapping


class _Expansion:
    """Expands YAML's nodes, with their aliases and `<<` merges, within a budget."""

    def __init__(self) -> None:
        self._values = 0

    def value(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise Unreadable(f"expands to more than {MAX_VALUES} values")
        if depth > MAX_DEPTH:
            raise Unreadable(f"is nested more than {MAX_DEPTH} levels deep")
        if node.tag not in _PLAIN_TAGS:
            raise Unreadable(f"line {_line(node)}: the tag {node.tag!r} is not supported")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        return None if node.tag == _TAG + "null" else node.value

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise Unreadable(f"line {_line(key)}: a key must be a plain name")
            if key.value in own:
                raise Unreadable(f"line {_line(key)}: the key {key.value!r} is given twice")
            value = self.value(child, depth)
            if key.tag != _TAG + "merge":
                own[key.value] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise Unreadable(f"line {_line(key)}: `<<` merges only mappings")
                merged = source | merged
        return merged | own


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
