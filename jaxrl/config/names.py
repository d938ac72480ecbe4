"""Python objects that a config names: `package.module:Name` or `path/file.py:Name`."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.config import imports
from jaxrl.config.values import suggestion
from jaxrl.errors import ConfigError

_MODULE_AND_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


def names_file(name: Any) -> bool:
    return isinstance(name, str) and name.rpartition(":")[0].endswith(".py")


def is_name(text: str) -> bool:
    """Return whether a text has the form `package.module:Name` or `path/file.py:Name`."""
    return names_file(text) or bool(_MODULE_AND_NAME.fullmatch(text))


def resolve(name: Any, key: str) -> Any:
    """Import what `name` names; an object stands for itself. `key` is the config key at fault."""
    if not isinstance(name, str):
        return name
    if name.startswith("<"):
        raise ConfigError.at(
            key,
            f"the run was given the Python object {name}, which cannot be imported again. "
            f"Set {key} to package.module:Name or path/file.py:Name.",
        )
    where, _, attribute = name.rpartition(":")
    if not where or not attribute:
        raise ConfigError.at(key, f"write {name!r} as package.module:Name or path/file.py:Name.")
    module = import_module(where, key)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        hint = suggestion(attribute, dir(module))
        raise ConfigError.at(key, f"{where} defines no {attribute}.{hint}") from None


def import_module(where: str, key: str) -> ModuleType:
    """Import a file, or a module that is installed or lies in the working directory."""
    file = Path(where).resolve() if where.endswith(".py") else None
    if file and file not in imports.known.checked and not file.is_file():
        raise ConfigError.at(key, f"there is no file {where}. Correct the path.")
    try:
        if file:
            return imports.from_file(file)
        imports.add_to_search(Path.cwd())
        return imports.from_project(where, imports.working_homes(where))
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
            raise ConfigError.at(
                key,
                f"there is no module {where}. Install it, or name its file as path/file.py:Name.",
            ) from None
        raise ConfigError.at(key, f"importing {where} failed:\n{user_traceback(error)}") from error


def name_of(target: Any) -> str:
    """The name that imports `target` again, or `<a description>` if there is none."""
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    name = getattr(target, "__qualname__", None)
    if module is None or name is None or "<" in name:
        return f"<{name or type(target).__qualname__}>"
    # Importing the script again would start its run again, and a method's name loses its object.
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if module.__name__ == "__main__" or found != target:
        return f"<{name}>"
    from_file = module.__name__.startswith((imports.FILE, imports.FOLDER))
    return f"{module.__file__ if from_file else module.__name__}:{name}"


def user_traceback(error: BaseException) -> str:
    """The traceback of `error` without the frames of jaxrl and of the import system."""
    report = traceback.TracebackException.from_exception(error)
    ours = (f"{Path(__file__).parents[1]}{os.sep}", "<frozen importlib", importlib.__file__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).rstrip()
