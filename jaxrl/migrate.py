"""Reading what earlier releases have stored. No other module knows how that differs from today."""

from __future__ import annotations

_MOVED_PACKAGES = {"jaxrl.envs.host.": "jaxrl.envs.python."}


def module_name(stored: str) -> str:
    """Return today's name of a module that the pickle of a Python env refers to."""
    for old, new in _MOVED_PACKAGES.items():
        if stored.startswith(old):
            return new + stored.removeprefix(old)
    return stored
