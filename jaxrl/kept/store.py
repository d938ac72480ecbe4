"""Python objects on disk, which are given back only to a process that would make the same ones.

An entry's key holds the machine, JAX's settings and the places of the libraries. The entry also
lists the file of every module that its maker had imported, jaxrl's own among them, and is void once
any of those has changed.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import pickle
import re
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import jax
import psutil
from numpy._core._multiarray_umath import __cpu_features__

from jaxrl.kept.entries import Entries
from jaxrl.kept.trust import TRACED

# The packages whose code can be traced into a program, or that compile it.
_LIBRARIES = ("jaxrl", "jax", "jaxlib", "numpy", "scipy", "gymnasium", "mujoco", *TRACED)
_VARIABLES = ("XLA_", "FLAX_", "LIBTPU_", "NVIDIA_", "TF_", "MJX_")
_ONLY_REPORTING = re.compile(r"_log|logging|cache|dump|traceback")  # among JAX's options
_IMPORTED = time.time()  # a process's own time of birth can be late by a clock's correction
Stamp = tuple[int, int, int] | None  # a file's size and its two times of change


def stamp(path: str | os.PathLike[str]) -> Stamp:
    """Return what tells one version of a file from another, or None if there is no such file."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _surroundings() -> str:
    """Describe all outside a config and the modules' files on which a compiled program depends."""
    devices = jax.devices()
    flags = os.environ.get("XLA_FLAGS", "")
    specs = map(importlib.util.find_spec, _LIBRARIES)
    return repr(
        (
            (sys.version, [spec and spec.origin for spec in specs]),
            (devices[0].client.platform_version, [(x.platform, x.device_kind) for x in devices]),
            ([name for name, has in __cpu_features__.items() if has], cores()),
            sorted((k, x) for k, x in jax.config.values.items() if not _ONLY_REPORTING.search(k)),
            sorted((k, x) for k, x in os.environ.items() if k.startswith(_VARIABLES)),
            stamp(flags),  # it may name a file of flags
        )
    )


def cores() -> int:
    """Return how many cores this process may use. XLA divides its work on a CPU by that."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _module_files() -> list[str]:
    """List the files of the imported modules, but for Python's own and the main script."""
    stdlib, main = Path(sysconfig.get_path("stdlib")), sys.modules.get("__main__")
    own = (f"{stdlib}{os.sep}", f"{stdlib / 'site-packages'}{os.sep}")
    modules = [x for x in sys.modules.copy().values() if x is not main]
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    return [x for x in files if isinstance(x, str) and x.startswith(own[1]) >= x.startswith(own[0])]


def _began() -> float:
    """Return when this process began, in nanoseconds."""
    return min(psutil.Process().create_time(), _IMPORTED) * 1e9


class Store:
    """Reads and writes the objects of one start. Its methods may be called from several threads."""

    def __init__(self, entries: Entries) -> None:
        self._entries, self._stamp, self._prefix = entries, functools.cache(stamp), _surroundings()

    def load(self, key: str) -> tuple[Any] | None:
        """Return the object of this key in a tuple, or None if there is no valid one."""
        if (data := self._entries.read(self._prefix + key)) is None:
            return None
        stamps, pickled = pickle.loads(data)
        if any(self._stamp(path) != then for path, then in stamps.items()):
            return None
        return (pickle.loads(pickled),)

    def save(self, key: str, value: Any) -> None:
        """Keep an object, unless a module's file may have changed since this process read it."""
        stamps = {path: stamp(path) for path in _module_files()}
        began = _began()
        if all(each is None or each[2] < began for each in stamps.values()):
            self._entries.write(self._prefix + key, pickle.dumps((stamps, pickle.dumps(value))))
