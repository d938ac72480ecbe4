"""How large a config may be. `docs/config.md` states these limits."""

from __future__ import annotations

from typing import Any

from jaxrl.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_KEY = 1024  # characters
MAX_DIGITS = 4000
MAX_VALUES = 200_000  # in YAML, after aliases are expanded
MAX_CHARACTERS = 2 * MAX_BYTES  # likewise
MAX_SIZE = 5_000_000  # of data from Python, as `size_of` counts
MAX_SWEEP_SIZE = 10_000_000  # of all the points of a sweep together


def too_deep(source: str) -> ConfigError:
    return ConfigError(
        f"{source}: values are nested more than {MAX_DEPTH} deep, or contain themselves. "
        "Flatten them."
    )


def size_of(value: Any) -> int:
    """The number of values, where text counts as one more for every ten characters."""
    if isinstance(value, dict):
        return 1 + sum(map(size_of, value)) + sum(map(size_of, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(size_of, value))
    return 1 + len(value) // 10 if isinstance(value, str) else 1
