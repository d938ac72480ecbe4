"""The user's callbacks: finding and checking them, and what they are given."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxrl.config.names import resolve
from jaxrl.config.schema import Config
from jaxrl.core.calling import blame
from jaxrl.errors import ConfigError
from jaxrl.results.policy import Policy


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a callback is given at each log point.

    Attributes:
        iteration: The number of iterations that are complete.
        seconds: The time spent training so far, without compilation.
        metrics: The new rows of `metrics.csv` by column, as arrays with one entry for each member
            that logs here. `metrics["member"]` says which members those are.
    """

    iteration: int
    seconds: float
    metrics: dict[str, np.ndarray]

    def policy(self, member: int = 0, *, player: str | int | None = None) -> Policy:
        """Return a member's policy as it is at this log point.

        Call this while the callback runs. The policy is a copy, so it can be kept.

        Args:
            member: The member's number. One that has stopped gives its final policy.
            player: In an env with several, the one whose policy it is.

        Raises:
            ConfigError: The member has not started to train, or the callback has returned.
        """
        if "_policy" not in vars(self):
            raise ConfigError(
                f"Training has gone on since iteration {self.iteration:,}. Call progress.policy() "
                "inside the callback, and keep the policy."
            )
        return vars(self)["_policy"](member, player)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_policy"}


Callback = Callable[[Progress], Any]


@contextlib.contextmanager
def offering(progress: Progress, policy: Callable[..., Policy]) -> Iterator[None]:
    """Let `progress.policy` work for a while. Weights are copied only if a callback asks."""
    vars(progress)["_policy"] = policy
    try:
        yield
    finally:
        del vars(progress)["_policy"]


def callbacks_of(config: Config, given: Iterable[Any] | Callback = ()) -> list[Callback]:
    """Import and check the config's callbacks and the `given` ones, and list them in that order."""
    return [_checked(resolve(name, "callbacks")) for name in (*config.callbacks, *listed(given))]


def listed(given: Iterable[Any] | Callback | None) -> list[Any]:
    """The callbacks that a user has given, of which one alone needs no list."""
    return [given] if callable(given) or isinstance(given, str) else list(given or ())


def _checked(callback: Any) -> Callback:
    name = getattr(callback, "__name__", type(callback).__name__)
    if inspect.isclass(callback) and "__call__" in dir(callback):
        with blame("callbacks", f"building {name} without arguments"):
            callback = callback()
    if not callable(callback):
        raise ConfigError.at(
            "callbacks",
            f"expected a function like record(progress), got {type(callback).__name__}.",
        )
    if inspect.iscoroutinefunction(callback) or inspect.isgeneratorfunction(callback):
        raise ConfigError.at(
            "callbacks",
            f"calling {name} would not run its body. Make it a plain function, without "
            "async or yield.",
        )
    try:
        signature = inspect.signature(callback, follow_wrapped=False)
        signature.bind("progress")
    except ValueError:
        pass  # some built-in functions have no signature to check
    except TypeError:
        raise ConfigError.at(
            "callbacks",
            f"{name}{signature} cannot be called with one argument. Define it as "
            f"{name}(progress), and give any other argument a default.",
        ) from None
    return callback
