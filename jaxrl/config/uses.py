"""The user's code that a config leads to: each thing that it names, with the texts of its files."""

from __future__ import annotations

import collections
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.config import imports, sources
from jaxrl.config.ambiguity import is_free
from jaxrl.config.layers import takes_name
from jaxrl.config.names import name_of, names_file
from jaxrl.config.objects import Imported
from jaxrl.config.schema import Config
from jaxrl.config.section import Section

IN_SCRIPT = " in "  # what a script defines is kept as a file like "Maze in train.py"
_REPLACEABLE = ("callbacks", "evaluate.")  # a resumed run may name other files here


class Use(NamedTuple):
    """The code behind one name or object.

    Attributes:
        name: How `config.yaml` names it, if it can be imported again by that name.
        folders: Its own file and then those that it imports, each with its folder on the search
            path.
        texts: What each of these files held when it was imported.
    """

    name: str | None
    folders: sources.Found
    texts: dict[Path, bytes]


def uses_of(configs: Iterable[Config | dict[str, Any]]) -> dict[str, Use]:
    """The user's code in some configs, under labels that stay the same when the project moves.

    Call this once the code has been imported, since that can change where modules are found.
    """
    found: dict[str, Use] = {}
    seen, counts = set(), collections.Counter[str]()
    for key, target in (pair for config in configs for pair in _targets(config, "")):
        identity = (key, target if isinstance(target, str) else id(target))
        if identity not in seen and (use := _use(key, target)):
            own = target.rpartition(":")[2] if isinstance(target, str) else _qualified(target)
            file = f"{next(iter(use.folders)).name} " * key.startswith(_REPLACEABLE)
            counts[label := f"{key} {file}{own}"] += 1
            found[f"{label} {counts[label]}"] = use
        seen.add(identity)
    return found


def _targets(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Each name or object below a dotted key that may be the user's code."""
    if isinstance(value, Section | dict):
        for name, item in dict(value).items():
            if key or name not in ("sweep", "tune"):
                yield from _targets(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        yield from (pair for item in value for pair in _targets(item, key))
    elif isinstance(value, str):
        plain = key.replace("evaluate.test_env", "env").replace("evaluate.env", "env")
        if isinstance(value, Imported) or (takes_name(plain) and not is_free(plain.split("."))):
            yield key.removesuffix(".id") if plain != "env.id" else key, value
    elif isinstance(value, functools.partial):
        yield from _targets([value.func, *value.args, *value.keywords.values()], key)
    elif not isinstance(value, int | float | None):
        yield key.removesuffix(".id") if not key.endswith("env.id") else key, value


def _use(key: str, target: Any) -> Use | None:
    if isinstance(target, str) and target.startswith("gymnasium:") and key.endswith("env.id"):
        module, _, name = target.removeprefix("gymnasium:").rpartition(":")
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})
        creator = f"{module}:" if module else getattr(registry.get(name), "entry_point", None)
        use = _use("", creator) if creator else None
        return use and use._replace(name=None)
    if not isinstance(target, str):
        return _of_object(target)
    where = target.rpartition(":")[0]
    if names_file(target):
        file = Path(where).resolve()
        exists = file in imports.known.texts or file.is_file()
        first = sources.with_packages(file) if exists else {}
    elif key.endswith("env.id") and where.isidentifier() and where not in sys.modules:
        return None  # the prefix of a suite
    else:
        first = dict(reversed(sources.files_of(where, imports.working_homes(where)).items()))
    return _with_imports(target, first)


def _with_imports(name: str | None, first: sources.Found) -> Use | None:
    folders = imports.with_imports(first)
    return Use(name, folders, {file: imports.text_of(file) for file in folders}) if first else None


def _qualified(target: Any) -> str:
    return getattr(target, "__qualname__", type(target).__qualname__)


def _of_object(target: Any) -> Use | None:
    if not (name := name_of(target)).startswith("<"):
        return _use("", name)
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    path = getattr(module, "__file__", None)
    if not (module and path and path.endswith(".py") and os.path.isfile(path)):
        return None
    if not sources.is_own(file := sources.canonical(path)):
        return None
    if module.__name__ != "__main__":
        return _with_imports(None, {file: next(iter(sources.homes_of(file)), file.parent)})
    own = _qualified(target).rpartition("<locals>.")[2].partition(".")[0]
    wanted = target.__code__.co_names if own == "<lambda>" else [own]
    text = sources.part_of_script(imports.text_of(file), wanted)
    part = file.with_name(f"{own.strip('<>')}{IN_SCRIPT}{file.name}")
    folders = imports.with_imports(sources.imported_by(file, text, file.parent))
    texts = {part: text} | {each: imports.text_of(each) for each in folders}
    return Use(None, {part: file.parent} | folders, texts)
