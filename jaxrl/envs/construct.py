"""Building the user's envs and wrappers from their classes or factories."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl.core.calling import Arguments, blame, label, own_copy
from jaxrl.errors import ConfigError


def is_instance(target: Any) -> bool:
    """Return whether `target` is an env already, and not a class or a factory."""
    return not inspect.isclass(target) and (hasattr(target, "step") or not callable(target))


def takes(target: Any, kwargs: Mapping[str, Any], name: str) -> str | None:
    """Say how a factory takes an argument that `kwargs` leave open.

    Returns:
        "required" or "named" if its signature has it, "any" if it has `**kwargs`, and else None.
    """
    if is_instance(target) or name in kwargs:
        return None
    arguments = Arguments.of(target)
    if own := arguments.named.get(name):
        return "required" if own.default is own.empty else "named"
    return "any" if arguments.takes_any else None


def instantiate(target: Any, kwargs: Mapping[str, Any]) -> Any:
    """Build an env from its class or factory. An env that is built already is returned as it is."""
    if not is_instance(target):
        return call(target, kwargs, "env.id", "env.kwargs")
    if kwargs:
        raise ConfigError.at(
            "env.kwargs", "env.id is an env that is built already. Name its class, or remove these."
        )
    return target


def wrap(env: Any, wrapper: Any, kwargs: Mapping[str, Any]) -> Any:
    """Apply one entry of `env.wrappers`, and check that the result is an env."""
    if not callable(wrapper):
        raise ConfigError.at(
            "env.wrappers", f"{wrapper!r} cannot be called. Name a class or a function."
        )
    wrapped = call(wrapper, kwargs, "env.wrappers", "env.wrappers", env)
    if not (hasattr(wrapped, "step") or hasattr(wrapped, "step_env")):
        raise ConfigError.at(
            "env.wrappers",
            f"{label(wrapper)} returned a {type(wrapped).__name__}. Return the wrapped env.",
        )
    return wrapped


def call(
    target: Callable[..., Any], kwargs: Mapping[str, Any], key: str, kwargs_key: str, *args: Any
) -> Any:
    """Call `target` with its own copy of `kwargs`.

    An error names the config key `kwargs_key` if the arguments are at fault, and otherwise `key`.
    """
    # Playground's envs write their overrides into a default argument, which all of them share.
    defaults = {name: p.default for name, p in Arguments.of(target, len(args)).named.items()}
    shared = {name: x for name, x in defaults.items() if type(x).__name__ == "ConfigDict"}
    with blame(key, f"building {label(target)}"):
        try:
            return target(*args, **own_copy({**shared, **kwargs}))
        except TypeError as error:
            explain_arguments(str(error), target, kwargs, kwargs_key, len(args))
            raise


def explain_arguments(
    message: str, target: Any, kwargs: Mapping[str, Any], key: str, positional: int = 0
) -> None:
    """Raise a ConfigError if the message of a TypeError is about the arguments of `target`."""
    arguments = Arguments.of(target, positional)
    # A class with `**kwargs` may have passed the argument on, so the message is what names it.
    unexpected = re.search(r"unexpected keyword argument '(\w+)'", message)
    name = unexpected[1] if unexpected else next(iter(kwargs), "")
    if name in kwargs and (unexpected or "takes no arguments" in message):
        raise arguments.unknown(key, name) from None
    if "missing" in message:
        arguments.check(key, kwargs)
