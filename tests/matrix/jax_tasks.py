"""The task of `tasks.py` as JAX envs, and the user's networks, losses and callbacks."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment
from gymnax.wrappers.purerl import GymnaxWrapper

from tests.envs import brax_envs
from tests.matrix.tasks import ACTIONS, LENGTH, PLAYERS, Task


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

    def scaled(self, factor):
        return ScaledGymnax(self, factor)


class Brax:
    action_size, pay = 1, 1.0

    def __init__(self, **task):
        self.task, self.sys = Task(**task), brax_envs.System(1.0, 0.0)

    def reset(self, rng):
        info = {"draw": jax.random.uniform(rng), "time": jnp.int32(0), "x": jnp.float32(0)}
        return brax_envs.State(self.task.look(jnp, 0, 0.0), 0.0, 0.0, {}, info)

    def step(self, state, action):
        time, x, draw = (state.info[name] for name in ("time", "x", "draw"))
        time, x, reward, done = self.task.step(time, x, action, draw, self.sys.pay * self.pay)
        info = {"draw": (7 * draw + 0.3) % 1, "time": time, "x": x}
        obs = self.task.look(jnp, time, x)
        return state.replace(obs=obs, reward=reward, done=jnp.float32(done), info=info)

    def scaled(self, factor):
        return ScaledBrax(self, factor)


class JaxMarl:
    """Two players at once, each with a point of its own. One whose task ends early is dead."""

    agents, factor = PLAYERS, 1

    def __init__(self, **task):
        self.task = Task(**task)

    def observation_space(self, agent):
        return self.task.observation_space

    def action_space(self, agent):
        return ACTIONS[self.task.action]

    def reset(self, key):
        start = jnp.int32(0), jnp.float32(0), False
        return dict.fromkeys(PLAYERS, self.task.look(jnp, 0, 0.0)), dict.fromkeys(PLAYERS, start)

    def step_env(self, key, state, actions):
        obs, after, rewards, dones = {}, {}, {}, {}
        for name, bits in zip(PLAYERS, jax.random.key_data(key), strict=True):
            time, x, paid, done = self.task.step(
                *state[name][:2], actions[name], (bits >> 8) / 2**24
            )
            dones[name], rewards[name] = done | state[name][2], self.factor * paid
            obs[name], after[name] = self.task.look(jnp, time, x), (time, x, dones[name])
        return obs, after, rewards, dones | {"__all__": dones["a"] & dones["b"]}, {"x": x}

    def scaled(self, factor):
        self.factor = factor
        return self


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


class Torso(nn.Module):
    width: int

    @nn.compact
    def __call__(self, obs, action, train):
        x = jnp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves((obs, action))], -1)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(self.width)(x))
        return nn.Dropout(0.1, deterministic=not train)(nn.tanh(x))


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


def _first_allowed(obs):
    if isinstance(obs, dict) and "action_mask" in obs:
        return obs["action_mask"][:3].argmax()
    return jnp.int32(sum(jnp.float32(x).sum() for x in jax.tree.leaves(obs))) % 3


def discrete(obs):
    return _first_allowed(obs) - 1


def multi_discrete(obs):
    return [_first_allowed(obs), 1]


def box(obs):
    return _first_allowed(obs) / 2


def dict_actions(obs):
    return {"gear": _first_allowed(obs), "more": (box(obs),)}


unit_box = box


def look_at_the_policy(progress):
    player = "b" if "train_return/b" in progress.metrics else None
    progress.policy(member=int(progress.metrics["member"][0]), player=player)
