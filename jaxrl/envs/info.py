"""Reading a step's info. In `env.log_info`, `a.b` names the entry `b` of the dict `info["a"]`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.config.values import suggestion
from jaxrl.errors import ConfigError


def lookup(info: Any, key: str) -> Any:
    """Return the entry of `info` that `key` names, or None."""
    if not isinstance(info, Mapping):
        return None
    if key in info or "." not in key:
        return info.get(key)
    head, _, rest = key.partition(".")
    return lookup(info.get(head), rest)


def reported_cut(info: Mapping[str, Any]) -> Any:
    """Return whether `info` says that the episode ended only because of a time limit.

    Libraries with a single `done` report it there: Brax as "truncation", and Gym as
    "TimeLimit.truncated".
    """
    return info.get("truncation", info.get("TimeLimit.truncated", False))


def keys_of(info: Mapping[Any, Any]) -> list[str]:
    """List the keys of `info`, with dots for those of nested dicts."""
    keys = []
    for name, value in info.items():
        nested = isinstance(value, Mapping)
        keys += [f"{name}.{key}" for key in keys_of(value)] if nested else [str(name)]
    return keys


def unknown_key(key: str, known: Iterable[str]) -> ConfigError:
    """Return the error for a key in `env.log_info` that the env does not report."""
    known = sorted(known)
    fix = f"It has {', '.join(known)}." if known else "It is empty: return the value in info."
    return ConfigError.at(
        "env.log_info", f"the env's info has no {key}.{suggestion(key, known)} {fix}"
    )


def not_a_number(key: str, found: str) -> ConfigError:
    """Return the error for a key in `env.log_info` whose value is not a single number."""
    return ConfigError.at(
        "env.log_info",
        f"info[{key!r}] is {found}, and only single numbers can be logged. "
        "Reduce it in the env, or remove the key.",
    )
