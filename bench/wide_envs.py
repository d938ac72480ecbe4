"""Envs with large observations that do not compress: 1,000 floats, or a screen as Atari's."""

import gymnasium
import jax
import numpy as np
from gymnax.environments import environment, spaces

SHAPE, LENGTH = (1000,), 20
SCREEN, GAME = (84, 84), 100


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


def _noise(seed, xp):
    """A frame that does not compress, for far less than a random generator would cost."""
    mixed = (xp.arange(SCREEN[0] * SCREEN[1] // 4, dtype="uint32") + seed) * np.uint32(2654435761)
    return ((mixed ^ mixed >> 15) * np.uint32(2246822519)).view("uint8").reshape(SCREEN)


class Screen(Wide):
    def observation_space(self, params):
        return spaces.Box(0, 255, SCREEN, np.uint8)

    def reset_env(self, key, params):
        return _noise(jax.random.bits(key), jax.numpy), environment.EnvState(0)

    def step_env(self, key, state, action, params):
        obs, _ = self.reset_env(key, params)
        return obs, environment.EnvState(state.time + 1), 1.0, False, {}

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=GAME)


class ScreenPython(WidePython):
    observation_space = gymnasium.spaces.Box(0, 255, SCREEN, np.uint8)

    def look(self):
        return _noise(self.np_random.integers(2**32, dtype=np.uint32), np)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = GAME
        return self.look(), {}

    def step(self, action):
        self.left -= 1
        return self.look(), 1.0, False, not self.left, {}
