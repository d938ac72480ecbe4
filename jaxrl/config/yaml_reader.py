"""YAML to plain data, from its node graph, where size, duplicates and spelling can be seen."""

from __future__ import annotations

import datetime
import itertools
import re
import warnings
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from jaxrl import migrate
from jaxrl.config.ambiguity import (
    DOTTED_THOUSANDS,
    doubt_about,
    doubt_about_number,
    is_free,
    read_float,
    unmarked,
)
from jaxrl.config.bounds import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, too_deep
from jaxrl.config.objects import (
    ARRAY,
    IMPORT,
    TIME,
    TIMESTAMP,
    UNSAVED,
    Imported,
    Tagged,
    Unsaved,
)
from jaxrl.config.values import one_or_several
from jaxrl.errors import ConfigError

KeyPath = tuple[str, ...]
_STANDARD = "tag:yaml.org,2002:"
_SCALAR_TAGS = {f"{_STANDARD}{name}" for name in ("null", "bool", "int", "float")}
# People do not write all of these, and jaxrl always does.
_RESOLVED_KEYS = {"schedule_budget", "num_seeds", "sweep", "tune"}
_TOO_MANY = (
    f"more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters. Use fewer nested aliases, "
    "and move data out of the config."
)


def _fewest_values(text: str) -> int:
    """A quick count by punctuation, since parsing a file far past the limit takes half a minute."""
    block_text = r"^( *+).*[|>][-+]?\n(?:\1 .*\n|\n)*"
    bare = re.sub(rf"""(?m){block_text}|#.*|"[^"\n]*"|'[^'\n]*'""", "", text)
    in_brackets = re.sub(r"\A[^\[{]*", "", bare)
    return in_brackets.count(",") + len(re.findall(r"(?m)^ *-\s", bare)) + 2 * bare.count(": ")


def _is_bare(node: ScalarNode) -> bool:
    return not node.style and len(node.value) <= 200


def _doubt(node: ScalarNode, value: Any, path: KeyPath) -> str | None:
    """Say why a value under these keys may be meant otherwise than it is read, or return None."""
    if _is_bare(node) and is_free(path):
        if type(value) is str:
            return doubt_about(value)
        if re.fullmatch(r"0\d+", node.value):
            return f'{node.value} would be a number. Write {value}, or "{node.value}" in quotes.'
    return doubt_about_number(value, path)


class Document(NamedTuple):
    data: Any
    lines: dict[KeyPath, int]
    resolved: bool = False  # jaxrl wrote it


class YamlReader:
    """The limits on size hold for all that one reader parses, such as a command's overrides."""

    def __init__(self) -> None:
        self.values = self.characters = 0

    def parse(self, text: str, source: str, path: KeyPath = ()) -> Document:
        """`path` holds the keys under which the text stands."""
        # The scanner is quadratic in the depth of brackets, so that is bounded first.
        if re.search(rf"(?:[\[{{][^\[\]{{}}]*){{{4 * MAX_DEPTH}}}", text):
            raise too_deep(source)
        if _fewest_values(text) > MAX_VALUES:
            raise ConfigError(f"{source}: {_TOO_MANY}")
        self.yaml, self.text, self.source = YAML(typ="safe", pure=True), text, source
        self.lines: dict[KeyPath, int] = {}
        try:
            with warnings.catch_warnings(action="ignore"):
                root = self._compose()
                pairs = root.value if isinstance(root, MappingNode) else []
                keys = {key.value for key, _ in pairs if isinstance(key, ScalarNode)}
                self.resolved = keys >= _RESOLVED_KEYS
                self.unquoted = self.resolved and migrate.lacks_quotes(text)
                data = None if root is None else self._read(root, path, 0)
        except RecursionError:
            raise too_deep(source) from None
        return Document(data, self.lines, self.resolved)

    def _compose(self) -> Node | None:
        try:
            return self.yaml.compose(self.text)
        except (YAMLError, AssertionError) as error:
            mark = getattr(error, "problem_mark", None)
            where = f"{self.source}:{mark.line + 1}" if mark else self.source
            problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        except (OverflowError, ValueError):  # the scanner hands any eight digits to chr()
            escape = re.search(r"\\U(?!000|0010)[0-9a-fA-F]{8}", self.text)
            line = self.text.count("\n", 0, escape.start()) + 1 if escape else 1
            where = f"{self.source}:{line}"
            problem = (
                f"the escape {escape[0]} is no character" if escape else "a number is too long"
            )
        fix = "Check indents, colons and brackets"
        if r"'\t'" in problem:
            fix = "Indent with spaces, not tabs"
        elif "escape" in problem:
            fix = "Put text with backslashes in single quotes"
        raise ConfigError(f"{where}: not valid YAML: {problem}. {fix}.")

    def _fail(self, node: Node, message: str, path: KeyPath = ()) -> ConfigError:
        key = ".".join(path)
        if self.source.endswith(f": {key}"):  # an override, which has named its key already
            return ConfigError(f"{self.source}: {message}")
        return ConfigError(
            f"{self.source}:{node.start_mark.line + 1}: {key}{key and ': '}{message}"
        )

    def _spelling(self, first: Node, last: Node) -> str:
        return self.text[first.start_mark.index : last.end_mark.index]

    def _read(self, node: Node, path: KeyPath, depth: int, is_key: bool = False) -> Any:
        self.values += 1
        self.characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if max(depth, len(path)) > MAX_DEPTH:
            raise too_deep(self.source)
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            raise self._fail(node, _TOO_MANY)
        tag = str(node.tag)
        is_array = isinstance(node, SequenceNode) and ARRAY.fullmatch(tag)
        ours = is_array or (tag in (IMPORT, TIME) and isinstance(node, ScalarNode))
        if not (ours or tag.startswith(_STANDARD)) or "python/" in tag:
            raise self._fail(node, f"the tag {tag} is not read. Write a plain value.")
        if isinstance(node, MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, SequenceNode):
            items = self._sequence(node, path, depth + 1)
            return Tagged(tag, unmarked(items)) if is_array else items
        assert isinstance(node, ScalarNode)
        value = self._scalar(node, tag)
        if not (is_key or self.unquoted) and (doubt := _doubt(node, value, path)):
            if "in quotes" in doubt and self.source.startswith("command line"):
                doubt += " A shell needs a second pair of quotes around those."
            raise self._fail(node, doubt, path)
        return value

    def _scalar(self, node: ScalarNode, tag: str) -> Any:
        text = node.value
        try:
            text.encode("utf-8", "surrogateescape")  # an escape can name half a character
            if tag == IMPORT:
                return Imported(text)
            if tag == TIME:
                return datetime.time.fromisoformat(text)
            if tag == TIMESTAMP and "!!timestamp" in self._spelling(node, node):
                kind = datetime.datetime if ":" in text else datetime.date
                return kind.fromisoformat(text)
            value = self.yaml.constructor.construct_object(node) if tag in _SCALAR_TAGS else text
        except (ValueError, KeyError, IndexError):
            raise self._fail(node, f"cannot read {text[:40]!r}. Correct or quote it.") from None
        if not _is_bare(node):
            return value
        if isinstance(value, str):
            return Unsaved(text) if self.resolved and UNSAVED.fullmatch(text) else text
        if isinstance(value, float) and DOTTED_THOUSANDS.fullmatch(text):
            return read_float(text)
        return value

    def _sequence(self, node: SequenceNode, path: KeyPath, depth: int) -> list[Any]:
        if node.flow_style:
            self._refuse_split_numbers(node, path)
        items = [self._read(item, (*path, str(i)), depth) for i, item in enumerate(node.value)]
        for item, value in zip(node.value, items, strict=True):
            unquoted = isinstance(value, str) and not item.style and not is_free(path)
            if node.flow_style and unquoted and (problem := one_or_several(value)):
                raise self._fail(item, f"{problem}.", path)
        return items

    def _refuse_split_numbers(self, node: SequenceNode, path: KeyPath) -> None:
        """Refuse a comma inside a number in brackets, which would make two items of it."""
        pairs = list(itertools.pairwise(node.value))
        gaps = [self.text[a.end_mark.index : b.start_mark.index][:2] for a, b in pairs]
        spaced = ", " in gaps
        for i, (a, b) in enumerate(pairs):
            if gaps[i] == "," and isinstance(a, ScalarNode) and isinstance(b, ScalarNode):
                typed = self._spelling(a, b)
                message = (
                    f"{typed} can be one number or two, since a comma separates the items of a "
                    "list. Write a number like 1024, 1_024 or 0.5, and a space after each comma."
                )
                if re.fullmatch(r"-?(0,0\d+|[1-9]\d{0,2},0\d\d)", typed):
                    raise self._fail(a, message, path)
                if spaced and re.fullmatch(r"-?\d{1,3},\d+", typed):
                    raise self._fail(a, message, path)

    def _mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[Any, Any]:
        if node.flow_style:
            self._refuse_split_values(node, path)
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, ScalarNode):
                raise self._fail(key_node, "a key must be a word or a number. Check the brackets.")
            key = self._read(key_node, path, depth, is_key=True)
            if key == "<<":
                bases = self._read(value_node, path, depth)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise self._fail(
                            key_node, "<< merges keys. Give it the alias of a mapping."
                        )
                    merged = {**base, **merged}
                continue
            inner = (*path, *key_node.value.split(".", MAX_DEPTH))
            if key in own:
                first = self.lines.get(inner, node.start_mark.line + 1)
                raise self._fail(
                    key_node, f"already set on line {first}. Remove one of them.", inner
                )
            self.lines[inner] = key_node.start_mark.line + 1
            own[key] = self._read(value_node, inner, depth)
        return {**merged, **own}

    def _refuse_split_values(self, node: Node, path: KeyPath) -> None:
        """In braces, a comma inside a number or a missing space leaves a key without a value."""
        for before, (key, value) in zip([None, *node.value], node.value, strict=False):
            if not isinstance(key, ScalarNode) or key.style or value.value != "" or value.style:
                continue
            if self.text.startswith(":", key.end_mark.index):
                continue
            if re.fullmatch(r"[\w.]+[:=].+", key.value):
                fixed = re.sub("[:=]", ": ", key.value, count=1)
                raise self._fail(key, f"{key.value} is a key with no value. Write {fixed}.", path)
            if re.fullmatch(r"[\d.]+\)?", key.value):
                start = (before[0] if before else key).start_mark.index
                rest = re.match(r"[\d,]*\d|", self.text[key.end_mark.index :][:40])
                typed = self.text[start : key.end_mark.index][-60:] + (rest[0] if rest else "")
                raise self._fail(
                    key,
                    f"in braces a comma separates keys, so it splits `{typed}`. Write a number "
                    "like 1_000_000 or 0.5, and a list like [1, 2].",
                    path,
                )
