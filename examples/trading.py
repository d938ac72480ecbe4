"""A day of trading electricity with a small battery, as a Gymnasium env and as a gymnax env.

Each hour the agent holds, buys one unit or sells one. Doing nothing earns 0, and every purchase
is a loss until it is sold hours later, so the best day needs a plan. The two envs give identical
rollouts. Name either in a config:

    env: {id: examples/trading.py:TradingEnv, log_info: [profit]}
    env: {id: examples/trading.py:TradingGymnax, log_info: [profit]}

`python examples/trading.py` prints the best possible return.
"""

import gymnasium
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

HOLD, BUY, SELL = range(3)
HOURS = 24
CAPACITY = 2
# Cheap at night and at noon, dear in the morning and the evening. The last price is midnight's,
# which only the final observation shows.
PRICES = np.array(
    [
        *(0.60, 0.45, 0.35, 0.30, 0.40, 0.55, 0.80, 1.05, 1.15, 1.00, 0.80, 0.60),
        *(0.50, 0.45, 0.55, 0.70, 0.90, 1.15, 1.40, 1.35, 1.10, 0.90, 0.75, 0.65),
        0.60,
    ],
    np.float32,
)
CLOCK = np.linspace(-1, 1, HOURS + 1, dtype=np.float32)


def trade(xp, hour, stored, action):
    """The new charge and the cash earned. `xp` is numpy or jax.numpy.

    Buying when full and selling when empty do nothing.
    """
    change = xp.asarray([0, 1, -1])[action]
    new_stored = xp.clip(stored + change, 0, CAPACITY)
    return new_stored, xp.asarray(PRICES)[hour] * xp.float32(stored - new_stored)


def observe(xp, hour, stored):
    """The time of day, the price and the charge, each at unit scale."""
    return xp.asarray(
        [xp.asarray(CLOCK)[hour], xp.asarray(PRICES)[hour], stored / CAPACITY], xp.float32
    )


class TradingEnv(gymnasium.Env):
    def __init__(self):
        self.observation_space = gymnasium.spaces.Box(-1.0, 1.5, (3,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.stored, self.profit = 0, 0, np.float32(0)
        return observe(np, self.hour, self.stored), {}

    def step(self, action):
        self.stored, reward = trade(np, self.hour, self.stored, action)
        self.hour += 1
        self.profit += reward
        # Nothing follows the day's end, so it is a termination and not a time limit.
        terminated = self.hour == HOURS
        obs = observe(np, self.hour, self.stored)
        return obs, float(reward), terminated, False, {"profit": self.profit}


@struct.dataclass
class TradingState(environment.EnvState):
    stored: int
    profit: float


class TradingGymnax(environment.Environment):
    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=HOURS)

    def reset_env(self, key, params):
        state = TradingState(time=0, stored=0, profit=0.0)
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        stored, reward = trade(jnp, state.time, state.stored, action)
        state = TradingState(time=state.time + 1, stored=stored, profit=state.profit + reward)
        terminated = self.is_terminated(state, params)
        return self.get_obs(state), state, reward, terminated, {"profit": state.profit}

    def get_obs(self, state, params=None, key=None):
        return observe(jnp, state.time, state.stored)

    def is_terminated(self, state, params):
        return state.time >= HOURS

    def observation_space(self, params):
        return spaces.Box(-1.0, 1.5, (3,), jnp.float32)

    def action_space(self, params=None):
        return spaces.Discrete(3)


def optimum():
    """The best return of a day, by dynamic programming backwards from midnight."""
    value = [0.0] * (CAPACITY + 1)  # of each charge
    for hour in reversed(range(HOURS)):
        options = [
            [trade(np, hour, stored, action) for action in (HOLD, BUY, SELL)]
            for stored in range(CAPACITY + 1)
        ]
        value = [max(float(cash) + value[after] for after, cash in row) for row in options]
    return value[0]


if __name__ == "__main__":
    print(f"{optimum():.2f}")
