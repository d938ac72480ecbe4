"""Importing the user's own files, so that a run uses one known text of each.

Python imports a module once per process and knows it by its name alone. Here a new run imports an
edited file again, a run that has begun keeps the text that it began with, and two projects can each
have a module of the same name. The first keeps that name, and a later one gets a prefix.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import dataclasses
import hashlib
import importlib
import importlib.util
import inspect
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import psutil

from jaxrl.config import sources
from jaxrl.config.sources import Found

FILE, FOLDER = "jaxrl_file_", "jaxrl_folder_"  # the starts of the module names that are made here


@dataclasses.dataclass
class Imports:
    """What an env worker needs in order to import what this process has.

    Attributes:
        texts: The text of each file, as it is or will be imported.
        checked: The files whose text has been compared with the disk for the present run.
        places: The file or the folder for each module name that was made here.
        searched: The folders that were added to `sys.path` here.
    """

    texts: dict[Path, bytes] = dataclasses.field(default_factory=dict)
    checked: set[Path] = dataclasses.field(default_factory=set)
    places: dict[str, Path] = dataclasses.field(default_factory=dict)
    searched: set[Path] = dataclasses.field(default_factory=set)


known = Imports()
_importers: dict[Path, set[Path]] = collections.defaultdict(set)
_observed: dict[Path, Found] = collections.defaultdict(dict)  # imports seen as each file ran
_executed: set[str] = set()  # module names
_outdated: set[str] = set()  # modules that were made from an older text, their own or another's
_runs: list[None] = []  # one entry for each run that is under way


def renew() -> None:
    """Have the next imports look for edits, unless a run is under way."""
    if not _runs:
        known.checked.clear()
        importlib.invalidate_caches()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Keep the texts that have been read, whatever is loaded or edited meanwhile."""
    _runs.append(None)
    try:
        yield
    finally:
        _runs.pop()


def adopt(other: Imports) -> None:
    """In an env worker, import the texts that the trainer has, whatever is on the disk by now."""
    vars(known).update(vars(other), checked=set(other.texts))
    _install()


def text_of(file: Path) -> bytes:
    """A file's text as this process has imported it, or will."""
    if file not in known.texts:
        known.texts[file] = file.read_bytes()
        known.checked.add(file)
    return known.texts[file]


def with_imports(files: Found, fresh: bool = False) -> Found:
    """`files`, then all the user's files that they import. With `fresh`, edits are read."""
    found, waiting, edited = dict(files), list(files), []
    for file in waiting:  # it grows meanwhile
        if fresh and file not in known.checked and _read_again(file):
            edited.append(file)
        more = sources.imported_by(file, text_of(file), found[file]) | _observed[file]
        for other, folder in more.items():
            _importers[other].add(file)
            if other not in found and os.path.isfile(other):
                found[other] = folder
                waiting.append(other)
    _outdate(edited)
    return found


def _read_again(file: Path) -> bool:
    """Take a file's text from the disk, and return whether another may have been imported."""
    old, known.texts[file] = known.texts.get(file), file.read_bytes()
    known.checked.add(file)
    return _newer_than_bytecode(file) if old is None else old != known.texts[file]


def _newer_than_bytecode(file: Path) -> bool:
    """Whether a file that the user imported on their own has been edited since."""
    with contextlib.suppress(OSError, struct.error):
        header, now = Path(importlib.util.cache_from_source(file)).read_bytes()[4:16], file.stat()
        if now.st_mtime > psutil.Process().create_time():
            by_hash, *then = struct.unpack("<3I", header)
            return not by_hash and then != [int(now.st_mtime), now.st_size]
    return False


def _outdate(edited: list[Path]) -> None:
    for file in edited:  # it grows meanwhile
        edited += _importers[file] - {*edited}
    _outdated.update(_modules_of(edited) if edited else ())


def _modules_of(files: Sequence[Path]) -> Iterator[str]:
    names = {file.name for file in files}
    for name, module in list(sys.modules.items()):
        file = inspect.getattr_static(module, "__file__", None)
        if isinstance(file, str) and os.path.basename(file) in names and name != "__main__":
            yield from [name] if sources.canonical(file) in files else []


def _import(name: str, files: Found) -> ModuleType:
    """Import a module, after forgetting those of its modules that are out of date."""
    _install()
    if _outdated or not known.checked >= {*files}:
        needed = list(with_imports(files, fresh=True))
        for old in _outdated & {*_modules_of(needed)} if _outdated else ():
            _outdated.remove(old)
            _executed.discard(old)
            module, (package, _, last) = sys.modules.pop(old), old.rpartition(".")
            if getattr(sys.modules.get(package), last, None) is module:
                delattr(sys.modules[package], last)
    return importlib.import_module(name)


def from_file(file: Path) -> ModuleType:
    """Import a file by its resolved path."""
    for each in sources.kept_search(file) or [file.parent]:
        add_to_search(each)
    if (folder := sources.folder_of(file)) != file.parent:
        parts = file.relative_to(folder).with_suffix("").parts
        return from_project(".".join(parts).removesuffix(".__init__"), [folder])
    return _import(_name_for(FILE, file), {file: file.parent})


def from_project(module: str, homes: Sequence[Path]) -> ModuleType:
    """Import a module by its name, from `homes` if they have it."""
    return _import(_prefix(module, homes) + module, sources.files_of(module, homes))


def working_homes(module: str) -> list[Path]:
    """The working directory, if it and not Python's search path decides what a name means."""
    usual = sources.usual_place(module.partition(".")[0])
    ours = usual is None or usual.parent in known.searched or not os.path.exists(usual)
    return [Path.cwd()] if ours else []


def add_to_search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        known.searched.add(folder)


def _name_for(start: str, place: Path) -> str:
    # The name depends on the path alone, so that every process unpickles the same classes.
    name = start + hashlib.sha256(os.fsencode(place)).hexdigest()[:12]
    known.places[name] = place
    return name


def _prefix(module: str, homes: Sequence[Path]) -> str:
    """What to put before a module's name, if the plain name leads to another project's."""
    first = module.partition(".")[0]
    place = sources.place_of(first, homes)
    if place is None or place == sources.usual_place(first):
        return ""
    return f"{_name_for(FOLDER, place.parent)}."


class _Loader(SourceFileLoader):
    """Runs a file's known text, and gives it the modules of its own project.

    It uses no cached bytecode, which misses an edit of the same length within the same second.
    """

    def get_code(self, fullname: str) -> CodeType:
        file = sources.canonical(self.path)
        if fullname in _executed and _read_again(file):
            _outdate([file])  # the user has imported it again
        _executed.add(fullname)
        _outdated.discard(fullname)
        return self.source_to_code(text_of(file), self.path)

    def exec_module(self, module: ModuleType) -> None:
        file, prefixes = sources.canonical(self.path), dict[str, str]()

        def own_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if not level and name not in prefixes:
                prefixes[name] = _prefix(name, sources.homes_of(file))
            prefix = "" if level else prefixes[name]
            found = builtins.__import__(prefix + name, globals, locals, fromlist, level)
            return (
                sys.modules[prefix + name.partition(".")[0]] if prefix and not fromlist else found
            )

        vars(module)["__builtins__"] = {**vars(builtins), "__import__": own_import}
        super().exec_module(module)


class _Finder:
    """Finds modules as Python does, and has `_Loader` run those that belong to a run's code."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in known.places and name.startswith(FOLDER):
            package = ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [str(known.places[name])]
            return package
        if name in known.places:
            where = str(known.places[name])
            return importlib.util.spec_from_file_location(name, where, loader=_Loader(name, where))
        spec = PathFinder.find_spec(name, path, target)
        if target is not None:  # `importlib.reload`
            _executed.add(name)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return spec
        file = Path(spec.loader.path)
        if sources.is_own(file) and sources.is_own(file := sources.canonical(file)):
            if (importer := _importing_file()) in known.texts:
                depth = name.count(".") - name.startswith(FOLDER) + (file.stem == "__init__")
                _observed[importer][file] = file.parents[depth]
            if importer in known.texts or file in known.texts:
                spec.loader = _Loader(name, spec.loader.path)
        return spec


def _importing_file() -> Path:
    """The file whose code has asked for the present import, perhaps by a computed name."""
    frame, between = sys._getframe(), (__file__, importlib.__file__, "<frozen importlib._bootstrap")
    while frame.f_back and frame.f_code.co_filename.startswith(between):
        frame = frame.f_back
    return sources.canonical(frame.f_code.co_filename)


def _install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
