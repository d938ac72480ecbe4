"""One task, written for every kind of env and every space, and the user's code around it.

A point drifts towards 0 and the action pushes it. The reward is less its distance from 0.5. With
`noise`, the push is disturbed and may end the episode early. Without it, the task is deterministic,
so every way of playing one policy must give the same return.
"""

import dataclasses

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as vector_wrappers
from gymnax.environments import environment
from gymnax.wrappers.purerl import GymnaxWrapper

from tests.envs import brax_envs

LENGTH = 6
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
        push = sum(part.sum() for part in jax.tree.leaves(action))
        x = 0.7 * x + 0.2 * push + self.noise * (draw - 0.5)
        return time + 1, x, -pay * abs(x - 0.5), (time + 1 >= LENGTH) | (self.noise * draw > 0.4)


class Python(gymnasium.Env):
    def __init__(self, **task):
        self.task = Task(**task)
        self.observation_space = self.task.observation_space
        self.action_space = ACTIONS[self.task.action]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.x = 0, 0.0
        return self.task.look(np, 0, 0.0), {}

    def step(self, action):
        draw, action = self.np_random.random(), jax.tree.map(np.asarray, action)
        self.time, self.x, reward, done = self.task.step(self.time, self.x, action, draw)
        return self.task.look(np, self.time, self.x), reward, done, False, {"x": self.x}


def vector(num_envs, **task):
    return SyncVectorEnv([lambda: Python(**task)] * num_envs, autoreset_mode=AutoresetMode.DISABLED)


@struct.dataclass
class State(environment.EnvState):
    x: float


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 2 * LENGTH
    pay: float = 1.0
    start: float = 0.0


class Gymnax(environment.Environment):
    default_params = Params()

    def __init__(self, **task):
        self.task = Task(**task)

    def reset_env(self, key, params):
        x = jnp.float32(params.start)
        return self.task.look(jnp, 0, x), State(time=0, x=x)

    def step_env(self, key, state, action, params):
        # The key's own bits are random enough, and compile far faster than a draw.
        draw = (jax.random.key_data(key)[1] >> 8) / 2**24
        time, x, reward, done = self.task.step(state.time, state.x, action, draw, params.pay)
        return self.task.look(jnp, time, x), State(time=time, x=x), reward, done, {"x": x}

    def observation_space(self, params):
        return self.task.observation_space

    def action_space(self, params=None):
        return ACTIONS[self.task.action]


class Brax:
    action_size = 1

    def __init__(self, **task):
        self.task, self.sys = Task(**task), brax_envs.System(1.0, 0.0)

    def reset(self, rng):
        info = {"draw": jax.random.uniform(rng), "time": jnp.int32(0), "x": jnp.float32(0)}
        return brax_envs.State(self.task.look(jnp, 0, 0.0), 0.0, 0.0, {}, info)

    def step(self, state, action):
        time, x, draw = (state.info[name] for name in ("time", "x", "draw"))
        time, x, reward, done = self.task.step(time, x, action, draw, self.sys.pay)
        info = {"draw": (7 * draw + 0.3) % 1, "time": time, "x": x}
        obs = self.task.look(jnp, time, x)
        return state.replace(obs=obs, reward=reward, done=jnp.float32(done), info=info)


class ScaledGymnax(GymnaxWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def step(self, key, state, action, params=None):
        obs, state, reward, *rest = self._env.step(key, state, action, params)
        return obs, state, self.factor * reward, *rest


class ScaledBrax:
    action_size = 1

    def __init__(self, env, factor):
        self.env, self.factor, self.reset = env, factor, env.reset

    @property
    def unwrapped(self):
        return self.env

    def step(self, state, action):
        state = self.env.step(state, action)
        return state.replace(reward=self.factor * state.reward)


def scaled(env, factor):
    """A wrapper for any of the envs above, which multiplies its rewards."""
    if isinstance(env, gymnasium.Env | VectorEnv):
        library = vector_wrappers if isinstance(env, VectorEnv) else gymnasium.wrappers
        return library.TransformReward(env, lambda reward: factor * reward)
    return (ScaledBrax if hasattr(env, "action_size") else ScaledGymnax)(env, factor)


class Torso(nn.Module):
    width: int

    @nn.compact
    def __call__(self, obs):
        x = jnp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(obs)], -1)
        return nn.tanh(nn.Dense(self.width)(x))


class Cell(nn.Module):
    features: int
    start: float

    def initialize_carry(self, key, input_shape):
        return {"h": jnp.full((*input_shape[:-1], self.features), self.start)}

    @nn.compact
    def __call__(self, carry, x):
        h = nn.tanh(nn.Dense(self.features)(jnp.concatenate([x, carry["h"]], -1)))
        return {"h": h}, h


def penalty(outputs, sample, settings):
    size = sum(jnp.square(x).mean() for x in outputs.values())
    return 1e-2 * size, {"output_size": size}


def look_at_the_policy(progress):
    progress.policy(member=int(progress.metrics["member"][0]))
