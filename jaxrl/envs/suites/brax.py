"""Brax, without its training wrappers: they lose the final observation and replay one start."""

from __future__ import annotations

from typing import Any

import jax
from brax import envs
from gymnasium.spaces import Box

from jaxrl.config.sections import EnvConfig
from jaxrl.envs.construct import call
from jaxrl.envs.simulated import SimulatedEnv
from jaxrl.envs.simulator import Simulator, Step
from jaxrl.envs.suites import check_name, wrapped


class Brax(Simulator):
    default_limit = 1000  # as in brax.envs.create

    def __init__(self, env: Any) -> None:
        self.env = env
        self._actions = Box(-1.0, 1.0, (env.action_size,))

    def reset(self, key: jax.Array, params: None) -> tuple[Any, Any]:
        state = self.env.reset(key)
        return state.obs, state

    def step(self, key: jax.Array, state: Any, action: Any, params: None) -> Step:
        # Brax updates these dicts in place, and the caller's state must stay as it is.
        state = state.replace(metrics=dict(state.metrics), info=dict(state.info))
        state = self.env.step(state, action)
        info = {**state.info, **state.metrics}
        return Step(state.obs, state, state.reward, state.done, False, info)

    def action_space(self, params: None) -> Any:
        return self._actions


def make(name: str, config: EnvConfig) -> SimulatedEnv:
    check_name("brax", name, envs._envs)
    env = call(envs._envs[name], config.kwargs, "env.id", "env.kwargs")
    return SimulatedEnv(Brax(wrapped(env, config)), config)
