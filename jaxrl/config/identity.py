"""Telling whether two parts of configs are the same."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from jaxrl.config.objects import Tagged, Unsaved, saved
from jaxrl.config.section import Section
from jaxrl.config.values import Range, Schedule


def key_of(value: Any) -> str:
    """Return a text that is equal only for equal values.

    An object's `repr` may leave out what sets it apart, as a large array's does. So one that a
    config file cannot hold equals only itself.
    """
    if isinstance(value, Section | dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return f"{type(value).__name__}({', '.join(map(key_of, items))})"
    if value is None or isinstance(value, str | int | float | Schedule | Range | Tagged):
        return repr(value)
    stored = saved(value)
    return f"object {id(value)}" if isinstance(stored, Unsaved) else repr(stored)


def without(section: Any, names: Iterable[str]) -> list[tuple[str, Any]]:
    """List a section's keys with their values, and leave out `names`."""
    return [(name, value) for name, value in section if name not in names]
