"""A user's env file, as the runs beside it were trained on. Changing it would void them."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Follow(gymnasium.Env):
    """Shows a target and a constant, and pays for an action near the target."""

    observation_space, action_space = Box(-10, 10, (2,)), Box(-2, 3, (1,))

    def look(self):
        self.target = self.np_random.uniform(-0.8, 0.8)
        return np.float32([self.target, 9.81])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        reward, self.time = self.pay(action), self.time + 1
        return self.look(), reward, self.time == 7, False, {}

    def pay(self, action):
        return -(float(action[0] - self.target) ** 2)


class Car(Follow):
    """Takes a Dict of a choice and a number."""

    action_space = Dict(gear=Discrete(3, start=1), throttle=Box(0, 100, (1,)))

    def pay(self, action):
        return float(action["gear"] * self.target + action["throttle"][0] / 100)


class Pick(Follow):
    """Takes one of three choices."""

    action_space = Discrete(3)

    def pay(self, action):
        return float(action * self.target)
