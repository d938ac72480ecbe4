"""Text to plain data: YAML, TOML and JSON, with the line of every key."""

from __future__ import annotations

import codecs
import json
import re
import tomllib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from jaxrl.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000  # after aliases are expanded
KeyPath = tuple[str, ...]
# Word processors and web pages put these where a file needs plain characters.
_PLAIN = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": ""})
_SCALAR_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}


class Document(NamedTuple):
    data: Any
    lines: dict[KeyPath, int]


def read_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Give a readable config file.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path}: a config may have {MAX_BYTES:,} bytes. Move data out of it.")
    text = re.sub(r"\r+\n?", "\n", _decode(raw)).translate(_PLAIN).rstrip("\x1a\0")
    text = re.sub(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", r"\1\2", text, flags=re.DOTALL)  # from a chat
    if not text.strip():
        return Document(None, {})
    parse = {".toml": _parse_toml, ".json": _parse_json}.get(path.suffix.lower(), parse_yaml)
    try:
        return parse(text, str(path))
    except RecursionError:
        raise too_deep(str(path)) from None


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def too_deep(source: str) -> ConfigError:
    return ConfigError(
        f"{source}: values are nested more than {MAX_DEPTH} deep, or contain themselves. "
        "Flatten them."
    )


def parse_yaml(text: str, source: str) -> Document:
    # The scanner is quadratic in the depth of brackets, so that is bounded first.
    if re.search(rf"(?:[\[{{][^\[\]{{}}]*){{{4 * MAX_DEPTH}}}", text):
        raise too_deep(source)
    yaml = YAML(typ="safe", pure=True)
    try:
        with warnings.catch_warnings(action="ignore"):
            root = yaml.compose(text)
            reader = _YamlReader(yaml, source)
            return Document(None if root is None else reader.read(root, ()), reader.lines)
    except RecursionError:
        raise too_deep(source) from None
    except (YAMLError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = (
            "Indent with spaces, not tabs"
            if r"'\t'" in problem
            else "Check indents, colons and brackets"
        )
        where = f"{source}:{mark.line + 1}" if mark else source
        raise ConfigError(f"{where}: not valid YAML: {problem}. {fix}.") from None


class _YamlReader:
    """Builds data from YAML's node graph, where depth, size and duplicates can be seen."""

    def __init__(self, yaml: YAML, source: str) -> None:
        self.yaml, self.source = yaml, source
        self.lines: dict[KeyPath, int] = {}
        self.values = 0

    def fail(self, node: Node, message: str) -> ConfigError:
        return ConfigError(f"{self.source}:{node.start_mark.line + 1}: {message}")

    def read(self, node: Node, path: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if depth > MAX_DEPTH:
            raise too_deep(self.source)
        if self.values > MAX_VALUES:
            raise self.fail(node, f"more than {MAX_VALUES:,} values. Use fewer nested aliases.")
        tag = str(node.tag)
        if not tag.startswith("tag:yaml.org,2002:") or "python/" in tag:
            raise self.fail(node, f"the tag {tag} is not read. Write a plain value.")
        if isinstance(node, MappingNode):
            return self.mapping(node, path, depth + 1)
        if isinstance(node, SequenceNode):
            return [self.read(v, (*path, str(i)), depth + 1) for i, v in enumerate(node.value)]
        try:
            return (
                self.yaml.constructor.construct_object(node) if tag in _SCALAR_TAGS else node.value
            )
        except (ValueError, KeyError, IndexError):
            raise self.fail(
                node, f"cannot read {node.value[:40]!r}. Correct or quote it."
            ) from None

    def mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            key = self.read(key_node, path, depth)
            if isinstance(key, dict | list):
                raise self.fail(key_node, "a key must be a word or a number. Check the brackets.")
            if key == "<<":
                bases = self.read(value_node, path, depth)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise self.fail(key_node, "<< merges keys. Give it the alias of a mapping.")
                    merged = {**base, **merged}
                continue
            inner = (*path, *str(key).split("."))
            if key in own:
                first = self.lines.get(inner, node.start_mark.line + 1)
                raise self.fail(
                    key_node, f"{'.'.join(inner)}: already set on line {first}. Remove one of them."
                )
            self.lines[inner] = key_node.start_mark.line + 1
            own[key] = self.read(value_node, inner, depth)
        return {**merged, **own}


def _parse_toml(text: str, source: str) -> Document:
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        line = re.search(r"at line (\d+)", str(error))
        where = f"{source}:{line[1]}" if line else source
        quoted = f" Correct `{text.splitlines()[int(line[1]) - 1].strip()[:60]}`." if line else ""
        raise ConfigError(f"{where}: not valid TOML: {error}.{quoted}") from None
    return Document(data, _find_lines(data, text))


def _parse_json(text: str, source: str) -> Document:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                found = re.finditer(rf'"{re.escape(key)}"\s*:', text)
                lines = [str(text.count("\n", 0, match.start()) + 1) for match in found] or ["1"]
                raise ConfigError(
                    f"{source}:{lines[-1]}: {key}: set twice in one object (see lines "
                    f"{', '.join(lines[:10])}). Remove one of them."
                )
            result[key] = value
        return result

    # Comments and trailing commas become blanks, which keeps the line numbers.
    string = r'"(?:[^"\\\n]|\\.)*"'
    for extra in (r"//[^\n]*|/\*.*?(?:\*/|\Z)", r",(?=\s*[\]}])"):
        text = re.sub(f"(?s)({string})|{extra}", lambda m: m[1] or re.sub(".", " ", m[0]), text)
    try:
        data = json.loads(text, object_pairs_hook=unique)
    except ConfigError:
        raise
    except ValueError as error:
        where = f"{source}:{getattr(error, 'lineno', 1)}"
        problem = getattr(error, "msg", "a number is too long")
        raise ConfigError(f"{where}: not valid JSON: {problem}. Check quotes and commas.") from None
    return Document(data, _find_lines(data, text))


def _find_lines(data: Any, text: str, path: KeyPath = (), start: int = 0) -> dict[KeyPath, int]:
    """Parsers of TOML and JSON keep no lines, so look for each key after its parent."""
    lines: dict[KeyPath, int] = {}
    if isinstance(data, Mapping) and len(path) < 4:
        for key, value in list(data.items())[:100]:
            pattern = re.compile(rf"""(?m)^[^#\n]*?(?<![\w-])({re.escape(key)})["']?\s*[:=.\]]""")
            if match := pattern.search(text, text.rfind("\n", 0, start) + 1):
                inner = (*path, *key.split("."))
                lines[inner] = text.count("\n", 0, match.start(1)) + 1
                lines |= _find_lines(value, text, inner, match.start(1))
    return lines
