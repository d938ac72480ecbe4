"""Importing gymnax without its plotting libraries, which take longer than all the rest of it."""

from __future__ import annotations

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

_PLOTTING = ("matplotlib", "matplotlib.pyplot", "matplotlib.colors", "seaborn")


class _Postponed(ModuleType):
    """Stands for a module in gymnax's namespaces, and imports it when something is drawn."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if f"{self.__name__}.{name}" in _PLOTTING:
            return _Postponed(f"{self.__name__}.{name}")
        _withdraw()
        return getattr(importlib.import_module(self.__name__), name)


def _withdraw() -> None:
    for name in _PLOTTING:
        if isinstance(sys.modules.get(name), _Postponed):
            del sys.modules[name]


class _GymnaxLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if "matplotlib" not in sys.modules:
            sys.modules.update({name: _Postponed(name) for name in _PLOTTING})
        try:
            super().exec_module(module)
        finally:
            _withdraw()


class _GymnaxFinder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "gymnax" else None
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _GymnaxLoader(name, spec.origin)
        return spec


@contextlib.contextmanager
def light_gymnax() -> Iterator[None]:
    """Within this, whoever imports gymnax first leaves matplotlib and seaborn for later."""
    sys.meta_path.insert(0, finder := _GymnaxFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
