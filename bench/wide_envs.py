"""Envs that show 1,000 random numbers, 4 kB that do not compress, for `memory.py`."""

import gymnasium
import jax
import numpy as np
from gymnax.environments import environment, spaces

SHAPE, LENGTH = (1000,), 20


class Wide(environment.Environment):
    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=LENGTH)

    def observation_space(self, params):
        return spaces.Box(-9, 9, SHAPE)

    def action_space(self, params=None):
        return spaces.Discrete(3)

    def reset_env(self, key, params):
        return jax.random.normal(key, SHAPE), environment.EnvState(0)

    def step_env(self, key, state, action, params):
        obs, _ = self.reset_env(key, params)
        return obs, environment.EnvState(state.time + 1), obs[action], False, {}


class WidePython(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-9, 9, SHAPE)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = LENGTH
        return self.np_random.standard_normal(SHAPE, np.float32), {}

    def step(self, action):
        obs, self.left = self.np_random.standard_normal(SHAPE, np.float32), self.left - 1
        return obs, float(obs[action]), False, not self.left, {}
