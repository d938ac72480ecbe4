"""Finding the user's own Python files, and those that they import, without running any."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

SEARCH = ".search"  # in a run's copy of the code: the folders that were on the search path
_NOT_OWN = tuple(
    f"{Path(folder).resolve()}{os.sep}"
    for folder in (Path(__file__).parents[1], sysconfig.get_path("stdlib"))
)
_ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w.]*")

Found = dict[Path, Path]  # each file, and the folder on the search path that leads to it


def canonical(path: str | Path) -> Path:
    """Return the one spelling of a file's path. A link to a file keeps its own place."""
    return Path(path).parent.resolve() / Path(path).name


def is_own(path: Path) -> bool:
    """Whether a file or a folder is the user's, and no part of Python, jaxrl or a library."""
    installed = {"site-packages", "dist-packages"} & {*path.parts}
    if installed or f"{path}{os.sep}".startswith(_NOT_OWN):
        return False
    return not any(map(_holds_libraries, (each for each in path.parents if str(each) in sys.path)))


@functools.cache
def _holds_libraries(folder: Path) -> bool:
    """`pip install --target` fills a folder of any name."""
    return any(folder.glob("*.dist-info"))


def kept_search(file: Path) -> list[Path]:
    """Return the search path of the run's copy of the code that holds a file, if one does."""
    for folder in file.parents:
        if folder.parent.name == "code" and os.path.isfile(folder / SEARCH):
            return [folder / line for line in (folder / SEARCH).read_text("utf-8").splitlines()]
    return []


def folder_of(file: Path) -> Path:
    """The folder on the search path for a file that is named by its path.

    That is its own, unless it is a run's copy of a module within a package.
    """
    search = kept_search(file)
    return next((folder for folder in file.parents if folder in search), file.parent)


def with_packages(file: Path) -> Found:
    """A file that is named by its path, and then the files of the packages that import it."""
    folder = folder_of(file)
    packages = [each / "__init__.py" for each in file.parents if folder in each.parents]
    return dict.fromkeys([file, *filter(os.path.isfile, packages)], folder)


def homes_of(file: Path) -> list[Path]:
    """The folders whose modules belong to the same project as `file`, nearest first."""
    searched = {file.parent, *map(Path, map(os.path.realpath, sys.path))}
    if os.path.isfile(file.parent / "__init__.py") and str(file.parent) not in sys.path:
        searched.remove(file.parent)
    return [*(folder for folder in file.parents if folder in searched), *kept_search(file)]


def _inside(folder: Path, name: str) -> Path | None:
    """The file or the folder that `import name` finds in a folder."""
    package, module = folder / name, folder / f"{name}.py"
    if os.path.isfile(package / "__init__.py"):
        return package
    if os.path.isfile(module):
        return module
    return package if any(package.glob("*.py")) or any(package.glob("*/*.py")) else None


def usual_place(name: str) -> Path | None:
    """The file or the folder that Python's own `import name` gives, for a name without dots."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # such as `__main__`, which has no spec
        return Path(sysconfig.get_path("stdlib"))
    if spec is None:
        return None
    places = [*(spec.submodule_search_locations or ()), spec.has_location and spec.origin]
    return canonical(places[0] or sysconfig.get_path("stdlib"))


def place_of(name: str, homes: Sequence[Path]) -> Path | None:
    """The same for a module of the project in `homes`, or None if that is not the user's own.

    A library comes first, then the project's module, and then any other.
    """
    usual = usual_place(name)
    if usual is not None and not is_own(usual):
        return None
    return next(filter(None, (_inside(home, name) for home in homes)), usual)


def files_of(module: str, homes: Sequence[Path]) -> Found:
    """The user's files that importing a module runs: its packages', and last its own."""
    first, *rest = module.split(".")
    place = place_of(first, homes) if first else None
    return dict.fromkeys(_along(place, rest), place.parent) if place else {}


def _along(place: Path | None, names: Sequence[str]) -> Iterator[Path]:
    if place is None:
        return
    file = place / "__init__.py" if os.path.isdir(place) else place
    if file.suffix == ".py" and os.path.isfile(file):
        yield canonical(file)
    if names and file != place:
        yield from _along(_inside(place, names[0]), names[1:])


def imported_by(file: Path, text: bytes, folder: Path) -> Found:
    """The user's files that a file's text imports, also within functions.

    `folder` is the one on the search path that leads to `file`.
    """
    found, homes = Found(), homes_of(file)
    for level, module in _imports_in(text):
        if not level:
            found |= files_of(module, homes)
        elif level < len(file.parents):
            package = file.parents[level - 1]
            found |= dict.fromkeys(_along(package, [*filter(None, module.split("."))]), folder)
    return found


@functools.lru_cache(maxsize=4096)
def _imports_in(text: bytes) -> list[tuple[int, str]]:
    """Each module that the text may import, after the number of its leading dots."""
    found = []
    for node in ast.walk(_parsed(text)):
        if isinstance(node, ast.Import):
            found += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = f"{node.module}." if node.module else ""
            found += [(node.level, start + alias.name.strip("*")) for alias in node.names]
        elif isinstance(node, ast.keyword) and str(node.arg).endswith("entry_point"):
            named = _ENTRY_POINT.fullmatch(str(getattr(node.value, "value", "")))
            found += [(0, named[1])] if named else []
    return list(dict.fromkeys((level, name.rstrip(".")) for level, name in found))


def _parsed(text: bytes) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # importing the file reports that
        return ast.Module([], [])


def part_of_script(text: bytes, names: Sequence[str]) -> bytes:
    """The definitions of `names` in a script, with the top-level statements that they depend on.

    The rest of a script, such as the budget that it trains for, is no part of an env or a network.
    """
    tree, kinds = _parsed(text), (ast.ClassDef, ast.FunctionDef)
    chosen: list[ast.stmt] = [x for x in ast.walk(tree) if isinstance(x, kinds) and x.name in names]
    for node in chosen:  # it grows meanwhile
        used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        chosen += [each for each in tree.body if each not in chosen and used & _bound_by(each)]
    return "\n".join(map(ast.unparse, sorted(chosen, key=lambda node: node.lineno))).encode()


def _bound_by(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    names = ast.walk(node) if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) else ()
    return {x.id for x in names if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
