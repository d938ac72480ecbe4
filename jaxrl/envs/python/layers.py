"""Looking through a Python env's wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from gymnasium import Space

_OPAQUE = (Space, ModuleType, FunctionType)


def layers(env: Any, deep: bool = False) -> Iterator[Any]:
    """Yield `env` and all that it wraps, outermost first.

    With `deep`, this also enters a vector env that holds a single env.
    """
    while hasattr(env, "step"):
        yield env
        own = getattr(env, "__dict__", {})
        holds_one = own.get("num_envs") == 1 and isinstance(own.get("envs"), list)
        env = own["envs"][0] if deep and holds_one else own.get("env", own.get("aec_env"))


def is_wrapped(env: Any) -> bool:
    """Return whether the env has a wrapper other than jaxrl's own."""
    return sum(not type(layer).__module__.startswith("jaxrl.") for layer in layers(env)) > 1


def attribute(env: Any, name: str) -> Any:
    """Return the attribute `name` of the outermost layer that has it, or None.

    Gymnasium's wrappers do not forward attributes themselves.
    """
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)


def held(value: Any, depth: int = 8) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each attribute of an env and of the objects in it, as its `__dict__` and its name.

    This leaves out spaces, and looks only at the first item of a list.
    """
    seen, level = set(), [value]
    for _ in range(depth):
        firsts = [x[0] if isinstance(x, list | tuple) and x else x for x in level]
        level = []
        for each in firsts:
            own = getattr(each, "__dict__", None)
            if type(own) is dict and id(own) not in seen and not isinstance(each, _OPAQUE):
                seen.add(id(own))
                level += own.values()
                yield from ((own, name) for name in list(own))
