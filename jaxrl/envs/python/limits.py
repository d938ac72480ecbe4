"""Making `env.max_episode_steps` the one time limit that a Python env and all its wrappers see.

The limit counts the agent's steps, but it has to be raised beneath the wrappers, where an action
may be repeated and a reset may take steps of its own. So `StepCounter` counts on the outside, and
`Cut` truncates on the inside. Checkpoints hold this module's classes by name.
"""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeAwareObservation, TimeLimit

from jaxrl.envs.python.layers import layers


class StatedLimit(TimeLimit):
    """A `TimeLimit` that tells other wrappers the limit, and leaves enforcing it to `Cut`."""

    _elapsed_steps: Any

    def step(self, action: Any) -> Any:
        self._elapsed_steps += 1
        return self.env.step(action)


BOOKKEEPING = (TimeLimit, StatedLimit, OrderEnforcing, PassiveEnvChecker)  # only check or count


class Cut:
    """Replaces the innermost env's `step`, and truncates at the end of the agent's last step.

    Another wrapper would hide that env's attributes from the wrapper above it, which this does not.
    """

    def __init__(self, env: Any) -> None:
        self.env = env
        self.last = False  # the agent's step in progress is the episode's last
        self.taken, self.repeats = 0, 1  # inner steps within that step, and within the one before

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = type(self.env).step(self.env, *args, **kwargs)
        self.taken += 1
        if self.last and self.taken >= self.repeats and len(result) == 5:
            return *result[:3], True, result[4]
        return result


class StepCounter:
    """The outermost wrapper. It counts the agent's steps, and tells `Cut` which is the last."""

    def __init__(self, env: Any, cut: Cut, limit: int) -> None:
        self.env, self._cut, self._limit, self._steps = env, cut, limit, 0

    def reset(self, **options: Any) -> Any:
        self._steps, self._cut.last = 0, False
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        cut = self._cut
        if self._steps:
            cut.repeats = cut.taken
        self._steps += 1
        cut.taken, cut.last = 0, self._steps >= self._limit
        return self.env.step(action)


def own_limits(env: Any) -> list[int]:
    """List the limits of the env's `TimeLimit` wrappers."""
    return [x._max_episode_steps for x in layers(env, deep=True) if isinstance(x, TimeLimit)]


def state_limit(env: Any, limit: int) -> None:
    """Put `limit` wherever an env or a wrapper looks for it, in place of the env's own."""
    *outer, bare = layers(env, deep=True)
    if isinstance(bare, gymnasium.Env) and isinstance(bare.spec, EnvSpec | None):
        bare.spec = dataclasses.replace(bare.spec or EnvSpec("Env"), max_episode_steps=limit)
    for layer in outer:
        if isinstance(layer, TimeLimit):
            layer._max_episode_steps = sys.maxsize
        if type(layer) is TimeLimit:
            layer.__class__, layer._max_episode_steps = StatedLimit, limit
        if isinstance(layer, TimeAwareObservation):  # it read the limit when it was built
            layer.max_timesteps = limit
        if isinstance(layer, gymnasium.Wrapper):
            layer._cached_spec = None


def enforce_limit(env: Any, limit: int) -> Any:
    """Return `env`, changed so that every wrapper sees the truncation after `limit` steps."""
    *outer, bare = layers(env, deep=True)
    own = getattr(bare, "__dict__", None)
    if not outer or own is None or "step" in own or not hasattr(type(bare), "step"):
        return env  # cutting it from outside is all that is needed, or all that can be done
    own["step"] = Cut(bare)
    return StepCounter(env, own["step"], limit)


def shortest(*limits: int | None) -> int | None:
    """Return the smallest of the limits that are set, or None."""
    return min((limit for limit in limits if limit and limit < sys.maxsize), default=None)
