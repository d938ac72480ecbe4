"""Calling the user's code, with errors that name the config key at fault."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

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
        raise ConfigError.at(key, f"{doing} failed:\n{user_traceback(error)}") from error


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
    target = target.func if isinstance(target, functools.partial) else target
    name = getattr(target, "__name__", None) or type(target).__name__
    return "the factory" if name == "<lambda>" else name


class Arguments(NamedTuple):
    """What a user's class or function takes by name.

    Attributes:
        name: Its `label`.
        named: The parameters of its signature, without `*args` and `**kwargs`.
        takes_any: Whether it has `**kwargs`, or else a signature that cannot be read.
    """

    name: str
    named: dict[str, inspect.Parameter]
    takes_any: bool

    @classmethod
    def of(cls, target: Any, positional: int = 0) -> Arguments:
        """Read a signature, and leave out the first `positional` parameters."""
        try:
            found = list(inspect.signature(target).parameters.values())
        except (TypeError, ValueError):  # some built-in functions have none
            return cls(label(target), {}, takes_any=True)
        named = [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][positional:]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in found)
        return cls(label(target), {p.name: p for p in named}, takes_any)

    def missing(self, given: Collection[str]) -> list[str]:
        """List the parameters that have no default and are not `given`."""
        return [
            name for name, p in self.named.items() if p.default is p.empty and name not in given
        ]

    def unknown(self, key: str, argument: str) -> ConfigError:
        """Return the error for an argument that it does not take, which stands under `key`."""
        fix = f"It takes {', '.join(self.named)}." if self.named else "Remove it."
        hint, where = suggestion(str(argument), self.named), f".{argument}" * key.endswith("kwargs")
        return ConfigError.at(key + where, f"{self.name} has no argument {argument}.{hint} {fix}")

    def check(
        self, key: str, kwargs: Mapping[str, Any], supplied: Collection[str] | None = ()
    ) -> None:
        """Refuse the `kwargs` under a config key if one is unknown, or if one is missing.

        `supplied` are the arguments that jaxrl gives itself. With None, none counts as missing.
        """
        for argument in () if self.takes_any else kwargs.keys() - self.named:
            raise self.unknown(key, argument)
        if supplied is not None and (missing := self.missing((*kwargs, *supplied))):
            offer = f" jaxrl itself gives {', '.join(supplied)}." * bool(supplied)
            raise ConfigError.at(
                key, f"{self.name} needs {', '.join(missing)}. Add that to its kwargs.{offer}"
            )
