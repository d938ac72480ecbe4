"""The adapter for Brax.

Brax's own auto-reset is not used, because it loses the final observation and always returns to the
same initial state.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from brax import envs
from brax.envs.wrappers.training import AutoResetWrapper, EpisodeWrapper
from gymnasium.spaces import Box

from jaxrl.config.sections import EnvConfig
from jaxrl.envs.construct import call
from jaxrl.envs.info import reported_cut
from jaxrl.envs.revisions import revision_of
from jaxrl.envs.simulated import SimulatedEnv
from jaxrl.envs.simulator import Simulator, SimulatorStep
from jaxrl.envs.suites import check_name, wrapped


class Brax(Simulator):
    default_limit = 1000  # as in brax.envs.create

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env = env
        if revision_of(config) > 1:
            self._adopt_wrappers(config.max_episode_steps)
        self._actions = Box(-1.0, 1.0, (env.action_size,))

    def _adopt_wrappers(self, limit: int | None) -> None:
        """Take out the auto-reset, and give an `EpisodeWrapper` the limit that is in force."""
        outer: Any = self
        while (layer := vars(outer).get("env")) is not None:
            if type(layer) is AutoResetWrapper:
                outer.env = layer.env
                self.notes = ("Brax's AutoResetWrapper is left out: jaxrl resets the env itself.",)
                continue
            if isinstance(layer, EpisodeWrapper):
                if limit:
                    layer.episode_length = limit * layer.action_repeat
                self.default_limit = -(-layer.episode_length // layer.action_repeat)
            outer = layer

    def reset(self, key: jax.Array, params: None) -> tuple[Any, Any]:
        state = self.env.reset(key)
        return state.obs, state

    def step(self, key: jax.Array, state: Any, action: Any, params: None) -> SimulatorStep:
        # Brax updates these dicts in place, and the caller's state must stay as it is.
        state = state.replace(metrics=dict(state.metrics), info=dict(state.info))
        state = self.env.step(state, action)
        info = {**state.info, **state.metrics}
        terminated = jnp.logical_and(state.done, jnp.logical_not(reported_cut(state.info)))
        return SimulatorStep(state.obs, state, state.reward, terminated, state.done, info)

    def action_space(self, params: None) -> Any:
        return self._actions


def make(name: str, config: EnvConfig) -> SimulatedEnv:
    check_name("brax", name, envs._envs)
    env = call(envs._envs[name], config.kwargs, "env.id", "env.kwargs")
    return SimulatedEnv(Brax(wrapped(env, config), config), config)
