"""Saving a Python env's state as bytes for a checkpoint, and loading it again."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle

from jaxrl import migrate
from jaxrl.config import imports
from jaxrl.config.sources import files_of, homes_of
from jaxrl.core.calling import FAILURES

_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
_HOLD_ONLY_DATA = {"numpy", "pandas", "gymnasium", "jax", "jaxlib", *sys.stdlib_module_names}


class _Pickler(cloudpickle.Pickler):
    plain = True  # no object so far has had its own way of being pickled

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if getattr(kind, "__getstate__", None) is EzPickle.__getstate__:
            raise pickle.PicklingError("EzPickle keeps the constructor's arguments, not the state")
        package = "builtins" if inspect.isroutine(obj) else kind.__module__.partition(".")[0]
        if self.plain and package not in _HOLD_ONLY_DATA:
            self.plain = all(getattr(kind, hook) is getattr(object, hook) for hook in _HOOKS)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, files: Sequence[ModuleType]) -> None:
        super().__init__(io.BytesIO(data))
        self._files, self._present_name = files, functools.cache(self._look_up)

    def find_class(self, module: str, name: str) -> Any:
        module = migrate.module_name(module)
        return super().find_class(self._present_name(module, name.partition(".")[0]), name)

    def _look_up(self, module: str, name: str) -> str:
        """What the module that defined `name` is called now.

        That depends on where the project lies, and on which others this process has imported.
        """
        if module.startswith(imports.FILE):
            defining = [
                file.__name__
                for file in self._files
                if getattr(vars(file).get(name), "__module__", None) == file.__name__
            ]
            return defining[0] if len(defining) == 1 else module
        plain = module.partition(".")[2] if module.startswith(imports.FOLDER) else module
        homes = [home for file in self._files for home in homes_of(Path(str(file.__file__)))]
        homes += imports.working_homes(plain)
        return imports.from_project(plain, homes).__name__ if files_of(plain, homes) else module


def dumps(state: Any) -> bytes | None:
    """Pickle `state`, or return None if it cannot be pickled."""
    file = io.BytesIO()
    with contextlib.suppress(*FAILURES):  # what an object raises when it refuses is up to it
        _Pickler(file).dump(state)
        return file.getvalue()
    return None


def loads(data: bytes, files: Sequence[ModuleType]) -> Any:
    """Unpickle `data`, or return None if that fails.

    `files` are the modules that the config names by path. The user's classes are looked up in
    them and in their projects, wherever those lay when `data` was saved.
    """
    with contextlib.suppress(*FAILURES):
        return _Unpickler(data, files).load()
    return None


def is_plain_data(env: Any) -> bool:
    """Return whether `env` has no pickling hooks, so that loading it opens no file or port."""
    pickler = _Pickler(io.BytesIO())
    with contextlib.suppress(*FAILURES):
        pickler.dump(env)
        return pickler.plain
    return False
