"""Calling the user's constructors, with errors that name the config key at fault."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl.config.names import user_traceback
from jaxrl.config.values import suggestion
from jaxrl.errors import ConfigError, JaxrlError

# The errors to catch from the user's code. Its `sys.exit(0)` must not look like a finished run.
FAILURES = (Exception, SystemExit)


@contextlib.contextmanager
def blame(key: str, doing: str) -> Iterator[None]:
    """Turn an exception in the user's code into a `ConfigError` that shows its traceback.

    Args:
        key: The config key that names the code.
        doing: What was being done, such as "building the env".
    """
    try:
        yield
    except JaxrlError:
        raise
    except FAILURES as error:
        raise ConfigError(f"{key}: {doing} failed:\n{user_traceback(error)}") from error


def own_copy(value: Any) -> Any:
    """Copy a constructor's arguments, so that changing them does not affect another env.

    Functions, read-only arrays and objects that cannot be copied, such as a connection, stay
    shared.
    """
    if type(value) is dict:
        return {name: own_copy(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    if inspect.isroutine(value) or (isinstance(value, np.ndarray) and not value.flags.writeable):
        return value
    # A pandas table's own copy shares its data until one side writes to it, where that is safe.
    lazily = type(value).__module__.partition(".")[0] == "pandas"
    try:
        return copy.copy(value) if lazily else copy.deepcopy(value)
    except Exception:  # what an object raises when it refuses to be copied is up to it
        return value


def label(target: Any) -> str:
    """Return the name by which messages refer to a class, a function or an instance."""
    name = getattr(target, "__name__", None) or type(target).__name__
    return "the factory" if name == "<lambda>" else name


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
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):
        return None
    if own := parameters.get(name):
        return "required" if own.default is own.empty else "named"
    return "any" if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else None


def instantiate(target: Any, kwargs: Mapping[str, Any]) -> Any:
    """Build an env from its class or factory. An env that is built already is returned as it is."""
    if not is_instance(target):
        return call(target, kwargs, "env.id", "env.kwargs")
    if kwargs:
        raise ConfigError(
            "env.kwargs: env.id is an env that is built already. Name its class, or remove these."
        )
    return target


def wrap(env: Any, wrapper: Any, kwargs: Mapping[str, Any]) -> Any:
    """Apply one entry of `env.wrappers`, and check that the result is an env."""
    if not callable(wrapper):
        raise ConfigError(
            f"env.wrappers: {wrapper!r} cannot be called. Name a class or a function."
        )
    wrapped = call(wrapper, kwargs, "env.wrappers", "env.wrappers", env)
    if not hasattr(wrapped, "step"):
        raise ConfigError(
            f"env.wrappers: {label(wrapper)} returned a {type(wrapped).__name__}. "
            "Return the wrapped env."
        )
    return wrapped


def call(
    target: Callable[..., Any], kwargs: Mapping[str, Any], key: str, kwargs_key: str, *args: Any
) -> Any:
    """Call `target` with its own copy of `kwargs`.

    An error names the config key `kwargs_key` if the arguments are at fault, and otherwise `key`.
    """
    # Playground's envs write their overrides into a default argument, which all of them share.
    defaults = {p.name: p.default for p in _parameters(target)[len(args) :]}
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
    parameters = _parameters(target)[positional:]
    names = [parameter.name for parameter in parameters]
    unexpected = re.search(r"unexpected keyword argument '(\w+)'", message)
    name = unexpected[1] if unexpected else next(iter(kwargs), None)
    if name in kwargs and (unexpected or "takes no arguments" in message):
        where = f"{key}.{name}" if key.endswith("kwargs") else key
        fix = f"It takes {', '.join(names)}." if names else "Remove it."
        raise ConfigError(
            f"{where}: {label(target)} has no argument {name}.{suggestion(str(name), names)} {fix}"
        ) from None
    missing = [p.name for p in parameters if p.default is p.empty and p.name not in kwargs]
    if missing and "missing" in message:
        raise ConfigError(
            f"{key}: {label(target)} needs {', '.join(missing)}. Add that to its kwargs."
        ) from None


def _parameters(target: Any) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
