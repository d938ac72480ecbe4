"""The two interfaces that training sees: a JAX env, and a pool of Python envs.

Both take actions as the env itself does (see `core.actions.env_action`). Their observations have
exactly the containers, shapes and dtypes of `spec.observation`. Both report the true successor of a
step, and never the first observation of the next episode in its place. `env.max_episode_steps`,
`env.time_limit_is_terminal` and `env.wrappers` are already applied.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.spaces import EnvSpec
from jaxrl.errors import ConfigError

Params = Mapping[str, Any]  # values of the traced `env.params` by field name, as float scalars

ENV_PARAM = "env.params."  # the prefix of env parameters among a member's settings

# The keys in a step's `info` of an env that is `shaped`: the reward that learning sees, and 1
# where it is to see a termination, even if the episode goes on.
SHAPING = TRAINING_REWARD, TRAINING_TERMINATED = ("training reward", "training terminated")


def env_params(settings: Params) -> dict[str, Any]:
    """Return the settings that are the env's parameters, under the env's own names for them."""
    return {k.removeprefix(ENV_PARAM): v for k, v in settings.items() if k.startswith(ENV_PARAM)}


class StepOutcome(NamedTuple):
    """What one step produced."""

    next_obs: Any  # the true successor, also at the end of an episode
    reward: Any  # float32
    terminated: Any  # bool: the episode reached a terminal state, whose value is 0
    truncated: Any  # bool: the time limit ended it. This is never set together with `terminated`
    info: dict[str, Any]  # one float32 per logged key; NaN where the env gave none


class Env(abc.ABC):
    """What is known about an env before training, whether it is written in JAX or in Python."""

    spec: EnvSpec
    key: str = ""  # equal for envs that give the same compiled program
    is_built_in: bool = False  # whether no code of the user's is traced for it
    # The `env.params` that arrive as `Params`. The others are built in, so that members which
    # differ in them need a compile each.
    traced_params: tuple[str, ...] = ()
    bounds_vary: bool = False  # whether `action_bounds` depends on them
    has_trial: bool = False  # whether `check` does anything
    metrics: tuple[str, ...] = ()  # keys of `info` that are logged beside those of `env.log_info`
    notes: tuple[str, ...] = ()  # what `explain` should tell the user about this env
    warnings: tuple[str, ...] = ()  # what is likely to spoil a run on it
    faults: tuple[ConfigError, ...] = ()  # why it would give wrong results; `make_env` raises them
    seed_fault: ConfigError | None = None  # if it ignores its seed, the error for several seeds
    # The largest magnitude in each leaf of the observation during the start-up trial, if one ran.
    peaks: tuple[float, ...] = ()
    # Whether the compiled program calls back into Python, where an exception would end it.
    calls_python: bool = False
    # Whether learning sees other rewards and terminations than the log does (see `SHAPING`).
    shaped: bool = False
    # Only for a vector env, whose envs all move together: they come in multiples of this number.
    vector_size: int | None = None
    skips_steps: bool = False  # whether its envs are `EnvPool.waiting` after each episode
    has_rivals: bool = False  # it is a game of two sides, and one gains what the other loses

    @abc.abstractmethod
    def time_limit(self, params: Mapping[str, float]) -> int | None:
        """Return the most steps that an episode can take, or None if that is not known."""

    @abc.abstractmethod
    def capped(self, steps: int) -> Env:
        """Return a copy whose episodes are truncated after `steps`, unknown to the env itself."""

    @abc.abstractmethod
    def action_bounds(self, params: Params) -> tuple[Any, Any] | None:
        """Return the lower and upper bounds of the action's Boxes, float32 `[A]`, or None."""

    def adopt(self, spec: EnvSpec) -> None:
        """Take on a spec that has the same shapes, and perhaps other dtypes or another scaling."""
        self.spec = spec

    def with_every_param(self) -> tuple[Env, dict[str, float]]:
        """This env with its float parameters traced too, where they can be, and their values."""
        return self, {}

    def raise_failure(self) -> None:  # noqa: B027 (most envs have none)
        """Raise an error that the env has met inside a compiled program, and could not raise."""

    def check(self, params: Mapping[str, float]) -> None:  # noqa: B027 (most have no such params)
        """Repeat the start-up check with other values of the traced params."""


class JaxEnv(Env):
    """One env as pure functions, which training vmaps.

    The structure of a state never changes, nor does any leaf's shape or dtype. No leaf is weakly
    typed.
    """

    @abc.abstractmethod
    def reset(self, key: jax.Array, params: Params) -> tuple[Any, Any]:
        """Return the first observation and the state of a new episode."""

    @abc.abstractmethod
    def step(
        self, key: jax.Array, state: Any, action: Any, params: Params, fresh: tuple[Any, Any]
    ) -> tuple[Any, Any, StepOutcome]:
        """Return the observation to act on next, the state, and the outcome.

        If the episode ends, the first two belong to a new episode. `fresh` is a result of
        `reset` for that purpose: the caller makes it, so that it can make many at once.
        """


class EnvPool(abc.ABC):
    """Python envs that step together. Arrays are NumPy, with one row per env."""

    @abc.abstractmethod
    def configure(self, params: Mapping[str, np.ndarray], apart: bool = False) -> None:
        """Give each env its values of the traced params.

        With `apart`, the randomness of each episode after the next `reset` does not depend on what
        was done in those before. Vector envs reset themselves, and so cannot promise that.
        """

    @abc.abstractmethod
    def reset(self, seeds: Sequence[int]) -> Any:
        """Seed every env, start its first episode, and return the observations."""

    @abc.abstractmethod
    def step(self, actions: Any, active: np.ndarray) -> tuple[Any, StepOutcome]:
        """Step the active envs, and reset those whose episode ends.

        Returns the observations to act on next, and the outcomes. An inactive env is not
        touched: it repeats its observation in both, with no reward and no flag. Of a vector env,
        either all of a member's envs are inactive, or those that are stay so until `reset`.
        """

    def waiting(self) -> np.ndarray | None:
        """Return the envs that lack the first observation of their episode. None means none.

        A step of such an env ignores the action, and its outcome is that of an inactive env.
        """
        return None

    @abc.abstractmethod
    def save(self) -> list[bytes] | None:
        """Return each env's whole state, or None if these envs cannot be saved."""

    @abc.abstractmethod
    def restore(self, saved: Sequence[bytes]) -> bool:
        """Continue from a result of `save`, even one made with another number of workers.

        Returns:
            False if the envs cannot be read back. The pool then needs a `reset`.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Close the envs and end the workers. Safe to call twice."""


class HostEnv(Env):
    """A Python env, of which `open` makes the copies that are stepped."""

    @abc.abstractmethod
    def instance_bytes(self) -> int:
        """Return the memory that Python allocates for one copy. The first call builds one."""

    @abc.abstractmethod
    def open(self, count: int, members: int = 1) -> EnvPool:
        """Make `count` envs, in this process or in workers. The `members` have equal shares."""
