"""Looking through a Python env's wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def layers(env: Any, deep: bool = False) -> Iterator[Any]:
    """`env` and what it wraps, from the outside in. `deep` also enters a vector env's one env."""
    while hasattr(env, "step"):
        yield env
        own = getattr(env, "__dict__", {})
        holds_one = own.get("num_envs") == 1 and isinstance(own.get("envs"), list)
        env = own["envs"][0] if deep and holds_one else own.get("env")


def is_wrapped(env: Any) -> bool:
    """Whether a wrapper other than jaxrl's own lies around the env."""
    return sum(not type(layer).__module__.startswith("jaxrl.") for layer in layers(env)) > 1


def attribute(env: Any, name: str) -> Any:
    """The outermost layer's `name`, or None. Gymnasium's wrappers do not forward attributes."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)
