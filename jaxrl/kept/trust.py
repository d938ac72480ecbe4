"""Deciding whether a start may use kept programs.

The user's own code can read any file while it is traced, so no key could cover what it does. A
program is kept only if nothing but jaxrl and its libraries went into it.
"""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from jaxrl.config.objects import IMPORT, Imported, Tagged, Unsaved
from jaxrl.config.section import Section
from jaxrl.config.values import Range, Schedule

# The suites of JAX envs by their prefix in `env.id`, each with the package that it imports.
PACKAGES = {name: name for name in ("brax", "craftax", "jaxmarl", "jumanji", "navix", "pgx")}
PACKAGES |= {"playground": "mujoco_playground"}
_SUITES = "|".join(PACKAGES)
_LIBRARY_NAME = re.compile(rf"({_SUITES}|optax[\w.]*|gymnax\.wrappers[\w.]*|jaxrl\.[\w.]+):[\w.-]+")
_PLAIN_TEXT = re.compile(r"[\w .-]*")
_READS_DATA = "MNISTBandit-bsuite"
# jaxrl imports these only when it traces. If one is there already, it may have been changed.
TRACED = ("flax", "optax", "gymnax", *PACKAGES.values())


def libraries_untouched() -> bool:
    """Return whether this process has yet to import any library that networks or envs are from."""
    return not any(name in sys.modules for name in TRACED)


def is_built_in(value: Any, is_argument: bool = False) -> bool:
    """Return whether a part of a config is plain data that names no code or file of the user's."""
    if isinstance(value, Section | dict):
        items = dict(value).items()
        return all(is_built_in(x, is_argument or str(k).endswith("kwargs")) for k, x in items)
    if isinstance(value, list | tuple):
        return all(is_built_in(x, is_argument) for x in value)
    if isinstance(value, Imported | Unsaved):
        return False
    if isinstance(value, str):
        is_data = value == _READS_DATA or (is_argument and os.path.exists(value))
        return not is_data and bool(_PLAIN_TEXT.fullmatch(value) or _LIBRARY_NAME.fullmatch(value))
    if isinstance(value, Tagged):
        return value.tag != IMPORT
    return isinstance(value, int | float | Schedule | Range | None)
