"""The task of `tasks.py` for two players who take turns, each with a point of its own."""

import numpy as np
from pettingzoo import AECEnv

from jaxrl.core.spaces import leaves
from tests.matrix.tasks import ACTIONS, PLAYERS, Task


class Turns(AECEnv):
    possible_agents = PLAYERS

    def __init__(self, **task):
        self.task, self.pay, self.factor = Task(**task), 1.0, 1

    def observation_space(self, agent):
        return self.task.observation_space

    def action_space(self, agent):
        return ACTIONS[self.task.action]

    def observe(self, agent):
        return self.task.look(np, *self.points[agent])

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.agent_selection = list(PLAYERS), PLAYERS[0]
        self.points, self.infos = dict.fromkeys(PLAYERS, (0, 0.0)), {x: {} for x in PLAYERS}
        self.terminations, self.truncations = (dict.fromkeys(PLAYERS, False) for _ in range(2))

    def step(self, action):
        mover = self.agent_selection
        self.agent_selection = next((x for x in self.agents if x != mover), mover)
        if self.terminations[mover]:
            return self.agents.remove(mover)
        draw, action = self.rng.random(), tuple(map(np.asarray, leaves(action)))
        time, x, reward, done = self.task.step(*self.points[mover], action, draw, self.pay)
        self.points[mover], self.terminations[mover], self.infos[mover] = (time, x), done, {"x": x}
        self.rewards = {player: self.factor * reward * (player == mover) for player in self.agents}

    def scaled(self, factor):
        self.factor = factor
        return self
