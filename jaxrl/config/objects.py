"""Python objects in `kwargs` and `params`: how `config.yaml` holds them, or says it cannot."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import math
import re
from typing import Any

from jaxrl.config.names import name_of, resolve
from jaxrl.config.secrets import from_environment
from jaxrl.errors import ConfigError

TIMESTAMP, TIME, IMPORT = "tag:yaml.org,2002:timestamp", "!time", "!import"
ARRAY = re.compile(r"!(numpy|jax\.numpy)\.(bool|u?int(?:8|16|32|64)|float(?:16|32|64))")
UNSAVED = re.compile(r"<[\w.<>]+>")
MAX_ARRAY = 1000  # elements
_ARRAY_MODULES = {"ndarray": "numpy", "ArrayImpl": "jax.numpy"}  # by the name of the type


class Unsaved(str):
    """Stands for a value that could not be written, and names its type: `<DataFrame>`."""


class Imported(str):
    """The name of a class or a function. It is imported only when an env or a network is built."""


@dataclasses.dataclass(frozen=True)
class Tagged:
    """Data that YAML writes with a tag. An array stays so until an env or a network is built."""

    tag: str
    data: Any


def is_small_array(value: Any) -> bool:
    return hasattr(value, "tolist") and getattr(value, "size", math.inf) <= MAX_ARRAY


def saved(value: Any) -> Any:
    """What reads back as this very value, or else the mark that asks for it."""
    kind = type(value)
    if isinstance(value, Unsaved | Tagged):
        return value
    if isinstance(value, Imported):
        return Tagged(IMPORT, str(value))
    fixed_zone = isinstance(getattr(value, "tzinfo", None), datetime.timezone | None)
    if kind in (datetime.date, datetime.datetime, datetime.time) and fixed_zone:
        return Tagged(TIME if kind is datetime.time else TIMESTAMP, value.isoformat())
    if kind.__name__ in _ARRAY_MODULES and 0 < value.size <= MAX_ARRAY:
        tag = f"!{_ARRAY_MODULES[kind.__name__]}.{value.dtype.name}"
        if ARRAY.fullmatch(tag):
            return Tagged(tag, value.tolist()) if value.ndim else value.item()
    name = name_of(value)
    if isinstance(value, enum.Enum) and ":" in name_of(kind) and value.name in kind.__members__:
        name = f"{name_of(kind)}.{value.name}"
    if not name.startswith("<"):
        return Tagged(IMPORT, name)
    return Unsaved(name if UNSAVED.fullmatch(name) else "<object>")


def usable(value: Any, key: str) -> Any:
    """The value of a dotted key, as the user's code must get it."""
    if isinstance(value, Unsaved):
        raise ConfigError.at(
            key,
            f"the run was given a Python object, {value}, which its config.yaml cannot "
            "hold. Give it again: as an override, or in the config of jaxrl.train(..., "
            f"resume=True). If the text {value} was meant, put it in quotes in config.yaml.",
        )
    if isinstance(value, Imported):
        return resolve(str(value), key)
    if isinstance(value, Tagged):
        module, _, dtype = value.tag[1:].rpartition(".")
        try:
            return resolve(f"{module}:array", key)(value.data, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise ConfigError.at(
                key, f"this is no array of {dtype}: {error}. Correct it."
            ) from None
    if isinstance(value, dict):
        return {name: usable(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [usable(item, f"{key}.{i}") for i, item in enumerate(value)]
    return from_environment(value, key)
