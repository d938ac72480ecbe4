"""A shop that orders one product each day, and the rule that it orders by today."""

import gymnasium
import numpy as np


class Stock(gymnasium.Env):
    """An order arrives the next day. Demand doubles at the weekend, and unmet demand is lost."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (8,))  # the stock in tens, and the weekday
    action_space = gymnasium.spaces.Discrete(6)  # boxes of 4

    def __init__(self, demand=6.0):
        self.demand = demand

    def look(self):
        return np.float32([self.stock / 10, *(np.arange(7) == self.day % 7)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock = 0, 8
        return self.look(), {}

    def step(self, action):
        wanted = self.np_random.poisson(self.demand * (2 if self.day % 7 > 4 else 1))
        sold = min(wanted, self.stock)
        profit = 0.3 * sold - 0.1 * (self.stock - sold) - 0.4 * int(action)
        self.day, self.stock = self.day + 1, self.stock - sold + 4 * int(action)
        return self.look(), profit, False, self.day == 28, {"lost_sales": wanted - sold}


def reorder(obs):
    """Order two boxes, or three if the shelf is nearly empty, or none if it is full."""
    if obs[0] > 1.5:
        return 0
    return 3 if obs[0] < 0.9 else 2
