"""One task, written for every space, and as Python envs. Workers import this, so it needs no JAX.

A point drifts towards 0 and the action pushes it. The reward is less its distance from 0.5. With
`noise`, the push is disturbed and may end the episode early. Without it, the task is deterministic,
so every way of playing one policy must give the same return.
"""

import dataclasses

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as vector_wrappers

from jaxrl.core.spaces import leaves

LENGTH, PLAYERS = 6, ["a", "b"]
FLAT, IMAGE = Box(-9, 9, (2,)), Box(0, 255, (4, 4, 1), np.uint8)
ACTIONS = {
    "discrete": Discrete(3, start=-1),
    "multi-discrete": MultiDiscrete([3, 2]),
    "box": Box(0, 4, (1,)),
    "dict actions": Dict(gear=Discrete(3), more=Tuple([Box(0, 4, (1,))])),
    "unit box": Box(-1, 1, (1,)),
}


@dataclasses.dataclass(frozen=True)
class Task:
    """Its functions take `numpy` or `jax.numpy` as `xp`."""

    obs: str
    action: str
    noise: float = 0.0

    @property
    def observation_space(self):
        mask = MultiBinary(5 if self.action == "multi-discrete" else 3)
        return {
            "flat": FLAT,
            "image": IMAGE,
            "dict": Dict(state=FLAT, image=IMAGE, more=Tuple([Discrete(2)])),
            "masked": Dict(state=FLAT, action_mask=mask),
        }[self.obs]

    def look(self, xp, time, x):
        flat = xp.asarray([time / LENGTH, x], xp.float32)
        image = xp.clip(15 * time + xp.round(4 * x) * xp.arange(16) + 90, 0, 255)
        image = image.astype(xp.uint8).reshape(IMAGE.shape)
        if self.obs == "masked":
            allowed = xp.arange(self.observation_space["action_mask"].n) != time % 3
            return {"state": flat, "action_mask": allowed.astype(xp.int8)}
        both = {"state": flat, "image": image, "more": (xp.asarray(time % 2, xp.int32),)}
        return {"flat": flat, "image": image, "dict": both}[self.obs]

    def step(self, time, x, action, draw, pay=1.0):
        """The next time and position, the reward, and whether the episode has ended."""
        push = sum(part.sum() for part in leaves(action))
        x = 0.7 * x + 0.2 * push + self.noise * (draw - 0.5)
        return time + 1, x, -pay * abs(x - 0.5), (time + 1 >= LENGTH) | (self.noise * draw > 0.4)


class Python(gymnasium.Env):
    def __init__(self, **task):
        self.task, self.pay = Task(**task), 1.0
        self.observation_space = self.task.observation_space
        self.action_space = ACTIONS[self.task.action]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.x = 0, 0.0
        return self.task.look(np, 0, 0.0), {}

    def step(self, action):
        draw, action = self.np_random.random(), tuple(map(np.asarray, leaves(action)))
        self.time, self.x, reward, done = self.task.step(self.time, self.x, action, draw, self.pay)
        return self.task.look(np, self.time, self.x), reward, done, False, {"x": self.x}


def vector(num_envs, **task):
    return SyncVectorEnv([lambda: Python(**task)] * num_envs, autoreset_mode=AutoresetMode.DISABLED)


def scaled(env, factor):
    """A wrapper for any of the task's envs, which multiplies its rewards."""
    if isinstance(env, gymnasium.Env | VectorEnv):
        library = vector_wrappers if isinstance(env, VectorEnv) else gymnasium.wrappers
        return library.TransformReward(env, lambda reward: factor * reward)
    return env.scaled(factor)
