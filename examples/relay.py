"""A PettingZoo env: a spotter sees where a parcel is, and signals to a runner who does not."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

PLACES = np.array([-0.8, 0.0, 0.8])


class Relay(ParallelEnv):
    """Both lose the runner's distance from the parcel at each of 10 steps."""

    possible_agents = ["spotter", "runner"]

    def observation_space(self, agent):
        return Discrete(3) if agent == "spotter" else Box(-1, 1, (4,))

    def action_space(self, agent):
        return Discrete(3) if agent == "spotter" else Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.parcel, self.x, self.signal, self.time = self.rng.integers(3), 0.0, np.zeros(3), 0
        return self.observations(), self.for_all({})

    def step(self, actions):
        self.x = np.clip(self.x + 0.4 * actions["runner"][0], -1, 1)
        self.signal, self.time = np.eye(3)[actions["spotter"]], self.time + 1
        reward, cut = -abs(self.x - PLACES[self.parcel]), self.time == 10
        if cut:
            self.agents = []
        return self.observations(), *map(self.for_all, (reward, False, cut, {}))

    def observations(self):
        return {"spotter": self.parcel, "runner": np.float32([self.x, *self.signal])}

    def state(self):
        return np.float32([self.x, PLACES[self.parcel], *self.signal])

    def for_all(self, value):
        return dict.fromkeys(self.possible_agents, value)
