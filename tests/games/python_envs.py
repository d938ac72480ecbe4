"""PettingZoo envs with known answers. Workers import this, so it needs no JAX."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

NUMBERS = Box(-1e4, 1e4, (2,))


def seen(*numbers):
    return np.array(numbers, np.float32)


class Leaver(ParallelEnv):
    """Both earn 1 a step. `short` terminates after 2 steps, and `long` is cut after 5.

    Each sees its own number and 1 + the time.
    """

    possible_agents = ["short", "long"]

    def observation_space(self, agent):
        return NUMBERS

    def action_space(self, agent):
        return Discrete(2)

    def look(self):
        return {a: seen(self.possible_agents.index(a), 1 + self.time) for a in self.agents}

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.look(), {a: {} for a in self.agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents), "an action for a player who has left"
        self.time += 1
        ends = {a: a == "short" and self.time == 2 for a in self.agents}
        cuts = dict.fromkeys(self.agents, self.time == 5)
        obs, rewards = self.look(), dict.fromkeys(self.agents, 1.0)
        infos = {a: {"number": self.possible_agents.index(a)} for a in self.agents}
        self.agents = [a for a in self.agents if not (ends[a] or cuts[a])]
        return obs, rewards, ends, cuts, infos

    def state(self):
        return seen(7, self.time)

    def render(self):
        return np.eye(6)[self.time : self.time + 1].repeat(6, 0)


class Script(AECEnv):
    """Players move in the `order` given, and then the end pays A 1 and B -1.

    Each sees its own number and 1 + the time. One who `quits` terminates after its first move.
    """

    possible_agents = ["A", "B"]

    def __init__(self, order="AAB", quits=None):
        self.order, self.quits = order, quits

    def observation_space(self, agent):
        return NUMBERS

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return seen("AB".index(agent), 1 + self.time)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.agent_selection = ["A", "B"], 0, self.order[0]
        self.rewards, self._cumulative_rewards = ({"A": 0, "B": 0} for _ in range(2))
        self.terminations, self.truncations = ({"A": False, "B": False} for _ in range(2))
        self.infos = {"A": {}, "B": {}}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action in (0, 1)
        self.time += 1
        over = self.time == len(self.order)
        self.rewards = {a: over * (1 if a == "A" else -1) for a in self.agents}
        self.terminations = {a: over or a == mover == self.quits for a in self.agents}
        self.agent_selection = self.order[self.time % len(self.order)]
        self._deads_step_first()
