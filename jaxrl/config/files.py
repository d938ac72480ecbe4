"""A config file to plain data, with the line of every key."""

from __future__ import annotations

import decimal
import itertools
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import chardet
import rapidjson

from jaxrl.config.ambiguity import doubt_about_number, is_free, read_float
from jaxrl.config.bounds import MAX_BYTES, MAX_DEPTH, too_deep
from jaxrl.config.yaml_reader import Document, KeyPath, YamlReader
from jaxrl.errors import ConfigError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Word processors and web pages put these where a file needs plain characters.
_PLAIN = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": ""})
_MOST_LINES = 300  # keys of a TOML or JSON file whose line is looked for


def preset_folder() -> Path:
    """Return the folder of the presets, in an installed package or in a clone."""
    package = Path(__file__).parents[1]
    return package / "presets" if (package / "presets").is_dir() else package.parent / "configs"


def read_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Give a readable config file.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path}: a config may have {MAX_BYTES:,} bytes. Move data out of it.")
    encoding = chardet.detect(raw, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    text = re.sub(r"\r+\n?", "\n", raw.decode(encoding, "replace")).translate(_PLAIN)
    if not text.strip():
        return Document(None, {})
    parse = {".toml": _parse_toml, ".json": _parse_json}.get(path.suffix.lower())
    try:
        return (parse or YamlReader().parse)(text, str(path))
    except RecursionError:
        raise too_deep(str(path)) from None


def _map_scalars(data: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(data, dict):
        return {key: _map_scalars(value, change) for key, value in data.items()}
    return [_map_scalars(x, change) for x in data] if isinstance(data, list) else change(data)


def _parse_toml(text: str, source: str) -> Document:
    # The parser is quadratic in the parts of a dotted key, so those are bounded first.
    part = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\."""
    if re.search(rf"(?m)(?:^|[\[{{,])(?:{part}){{{4 * MAX_DEPTH}}}", text):
        raise too_deep(source)
    try:
        data = tomllib.loads(text, parse_float=read_float)
    except ValueError as error:
        line = re.search(r"at line (\d+)", str(error))
        where = f"{source}:{line[1]}" if line else source
        quoted = f" Correct `{text.split(chr(10))[int(line[1]) - 1].strip()[:60]}`." if line else ""
        raise ConfigError(f"{where}: not valid TOML: {error}.{quoted}") from None
    return _unambiguous(Document(data, _find_lines(data, text)), source, has_null=False)


def _unambiguous(document: Document, source: str, has_null: bool) -> Document:
    """Refuse a value of a TOML or JSON file that may be meant otherwise than it is read."""

    def check(value: Any, path: KeyPath) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                check(item, (*path, *key.split(".", MAX_DEPTH)))
        elif isinstance(value, list):
            for item in value:
                check(item, path)
        doubt = doubt_about_number(value, path)
        if value == "null" and not has_null and is_free(path):
            doubt = (
                '"null" would be passed on as text: only jaxrl\'s own keys take it for null. Leave '
                "the key out, or set it in an override."
            )
        if doubt:
            line = document.lines.get(path) or document.lines.get(path[:4], 1)
            raise ConfigError(f"{source}:{line}: {'.'.join(path)}: {doubt}")

    check(document.data, ())
    return document


def _parse_json(text: str, source: str) -> Document:
    class Decoder(rapidjson.Decoder):
        def start_object(self) -> Any:
            return []  # filled with pairs, so that a repeated key shows

        def end_object(self, pairs: Any) -> Any:
            result: dict[str, Any] = {}
            for key, value in pairs:
                if key in result:
                    found = itertools.islice(re.finditer(rf'"{re.escape(key)}"\s*:', text), 10)
                    lines = [str(text.count("\n", 0, match.start()) + 1) for match in found] or [
                        "1"
                    ]
                    raise ConfigError(
                        f"{source}:{lines[-1]}: {key}: set twice in one object (see lines "
                        f"{', '.join(lines)}). Remove one of them."
                    )
                result[key] = value
            return result

    try:
        data = Decoder(
            number_mode=rapidjson.NM_DECIMAL | rapidjson.NM_NAN,  # a Decimal keeps its spelling
            parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS,
        )(text)
    except ConfigError:
        raise
    except ValueError as error:
        at = re.fullmatch(r"Parse error at offset (\d+): (.*?)\.?", str(error))
        line = text.encode().count(b"\n", 0, int(at[1]) if at else 0) + 1
        raise ConfigError(
            f"{source}:{line}: not valid JSON: {at[2] if at else error}. Check quotes and commas."
        ) from None
    data = _map_scalars(data, lambda x: read_float(str(x)) if isinstance(x, decimal.Decimal) else x)
    return _unambiguous(Document(data, _find_lines(data, text)), source, has_null=True)


def _find_lines(data: Any, text: str) -> dict[KeyPath, int]:
    """Parsers of TOML and JSON keep no lines, so look for each key after its parent."""

    def find(data: Any, path: KeyPath, start: int) -> Iterator[tuple[KeyPath, int]]:
        if isinstance(data, Mapping) and len(path) < 4:
            for key, value in itertools.islice(data.items(), 100):
                name = re.escape(key[:100])
                pattern = re.compile(rf"""(?m)^[^#\n]*?(?<![\w-])({name})["']?\s*[:=.\]]""")
                match = pattern.search(text, text.rfind("\n", 0, start) + 1, start + 100_000)
                at, inner = match.start(1) if match else start, (*path, *key.split(".", MAX_DEPTH))
                yield inner, text.count("\n", 0, at) + 1
                yield from find(value, inner, at)

    return dict(itertools.islice(find(data, (), 0), _MOST_LINES))
