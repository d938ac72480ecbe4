"""A user's env file, as the runs beside it were trained on. Changing it would void them."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces


class Dial(environment.Environment):
    """A JAX env whose action is a Box away from zero."""

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=5)

    def reset_env(self, key, params):
        return jax.random.uniform(key, (2,)), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        reward = -jnp.abs(action - jnp.array([1.0, -0.5])).sum()
        return jax.random.uniform(key, (2,)), state.replace(time=state.time + 1), reward, False, {}

    def observation_space(self, params):
        return spaces.Box(0, 1, (2,))

    def action_space(self, params=None):
        return spaces.Box(jnp.array([0.25, -3.0]), jnp.array([4.0, -0.25]), (2,))


class Cells(gymnasium.Env):
    """A Python env that shows uint8 codes from 0 to 10, and pays for naming the first modulo 3."""

    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, shape):
        self.observation_space = gymnasium.spaces.Box(0, 255, tuple(shape), np.uint8)

    def look(self):
        self.cells = self.np_random.integers(0, 11, self.observation_space.shape, np.uint8)
        return self.cells

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        reward, self.time = self.pay(action), self.time + 1
        return self.look(), reward, self.time == 7, False, {}

    def pay(self, action):
        return float(action == self.cells.flat[0] % 3)


class Valve(Cells):
    """A Python env whose action is a Box away from zero."""

    action_space = gymnasium.spaces.Box(np.float32([0.25, -3]), np.float32([4, -0.25]))

    def pay(self, action):
        return float(action.sum())
