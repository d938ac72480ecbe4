"""Adapters for the optional suites of envs. Each module has `make(name, config)`."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from typing import Any

from jaxrl.config.names import resolve
from jaxrl.config.sections import EnvConfig
from jaxrl.config.values import suggestion
from jaxrl.core.calling import blame
from jaxrl.envs.construct import wrap
from jaxrl.errors import ConfigError

NAMES = (
    "atari",
    "brax",
    "craftax",
    "jaxmarl",
    "jumanji",
    "navix",
    "pettingzoo",
    "pgx",
    "playground",
)
MODULES = {"atari": "ale_py", "playground": "mujoco_playground"}  # where the two names differ


def make(suite: str, name: str, config: EnvConfig) -> Any:
    """Import a suite and build its env `name`, or say how to install the suite.

    A suite of games gives its library's own env, or a config that names it. That is then adapted
    like a user's.
    """
    if importlib.util.find_spec(MODULES.get(suite, suite)) is None:
        raise ConfigError.at(
            "env.id",
            f"{suite}:{name} needs the {suite} extra. In a clone of jaxrl, run: "
            f'pip install ".[{suite}]"',
        )
    with contextlib.redirect_stdout(sys.stderr):  # they print as they load; stdout is for results
        with blame("env.id", f"importing {suite}"):
            adapter = importlib.import_module(f"{__name__}.{suite}")
        return adapter.make(name, config)


def check_name(
    suite: str, name: str, known: Iterable[str], key: str = "env.id", what: str = "env"
) -> None:
    """Raise a `ConfigError` that lists the suite's envs, unless `name` is one of them."""
    known = sorted(known)
    if name not in known:
        raise ConfigError.at(
            key,
            f"{suite} has no {what} {name}.{suggestion(name, known)} It has {', '.join(known)}.",
        )


def wrapped(env: Any, config: EnvConfig) -> Any:
    """Apply wrappers that are written for the suite's own API."""
    for entry in config.wrappers:
        env = wrap(env, resolve(entry.id, "env.wrappers"), entry.kwargs)
    return env
