"""Looking through a Python env's wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def layers(env: Any, deep: bool = False) -> Iterator[Any]:
    """Yield `env` and all that it wraps, outermost first.

    With `deep`, this also enters a vector env that holds a single env.
    """
    while hasattr(env, "step"):
        yield env
        own = getattr(env, "__dict__", {})
        holds_one = own.get("num_envs") == 1 and isinstance(own.get("envs"), list)
        env = own["envs"][0] if deep and holds_one else own.get("env")


def is_wrapped(env: Any) -> bool:
    """Return whether the env has a wrapper other than jaxrl's own."""
    return sum(not type(layer).__module__.startswith("jaxrl.") for layer in layers(env)) > 1


def attribute(env: Any, name: str) -> Any:
    """Return the attribute `name` of the outermost layer that has it, or None.

    Gymnasium's wrappers do not forward attributes themselves.
    """
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)
