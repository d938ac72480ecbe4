"""Envs and networks whose right answers are known, and helpers that build agents without an env."""

import collections

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

from jaxrl.config.loading import load_config
from jaxrl.config.values import values_of
from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.core.types import Learner, Rollout
from jaxrl.learn.build import make_actor, make_regime
from jaxrl.learn.planner import Backend
from jaxrl.learn.registry import planner_for


@struct.dataclass
class ClockState(environment.EnvState):
    tag: jax.Array


@struct.dataclass
class ClockParams(environment.EnvParams):
    max_steps_in_episode: int = 3
    terminate_at: int = 10**6
    reward: float = 1.0
    bonus: float = 0.0  # for action 1
    speed: float = 1.0  # 0 makes the observation constant
    offset: float = 0.0
    tags: float = 0.0  # the size of a random number that stays for an episode
    bad_reward_at: int = -1
    bad_obs_at: int = -1


class Clock(environment.Environment):
    """Observes [steps so far, the episode's tag]."""

    def __init__(self, continuous=False):
        self.continuous = continuous

    @property
    def default_params(self):
        return ClockParams()

    def look(self, state, params):
        time = jnp.where(state.time == params.bad_obs_at, jnp.nan, state.time * params.speed)
        return jnp.stack([time + params.offset, state.tag * params.tags])

    def reset_env(self, key, params):
        state = ClockState(time=0, tag=jax.random.uniform(key))
        return self.look(state, params), state

    def step_env(self, key, state, action, params):
        state, taken = state.replace(time=state.time + 1), jnp.float32(action).sum()
        reward = jnp.where(
            state.time == params.bad_reward_at, jnp.inf, params.reward + params.bonus * taken
        )
        return (
            self.look(state, params),
            state,
            reward,
            state.time >= params.terminate_at,
            {"taken": taken},
        )

    def action_space(self, params=None):
        return spaces.Box(-1.0, 1.0, (1,)) if self.continuous else spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(-np.inf, np.inf, (2,))


class Unbounded(Clock):
    def action_space(self, params=None):
        return spaces.Box(0.0, np.inf, (1,))


class Numbered(gymnasium.Env):
    """Observes 100 x its number + the steps so far. Its episodes last `lengths[number]` steps."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, number=0, length=10**6, crash_at=None):
        self.number, self.length, self.crash_at, self.steps = number, length, crash_at, 0

    def look(self):
        return np.float32([100 * self.number + self.time])

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        if self.steps == self.crash_at:
            raise RuntimeError("the simulator broke")
        return self.look(), 1.0, self.time >= self.length, False, {}


def numbered(lengths):
    """Training's envs, in order, get these lengths. Envs made before, for checks, do not count."""
    seen = {}

    class Env(Numbered):
        def reset(self, *, seed=None, options=None):
            if seed is not None and seed > 1000:
                self.number = seen.setdefault(seed, len(seen)) % len(lengths)
                self.length = lengths[self.number]
            return super().reset()

    return Env


class Unsaveable(Numbered):
    def __reduce__(self):
        raise TypeError("holds a connection")


class Masked(gymnasium.Env):
    """Pays for the largest allowed choices, and refuses forbidden ones."""

    observation_space = gymnasium.spaces.Dict(
        {
            "image": gymnasium.spaces.Box(0, 255, (4, 4, 1), np.uint8),
            "more": gymnasium.spaces.Tuple(
                (gymnasium.spaces.Discrete(3, start=1), gymnasium.spaces.MultiBinary(2))
            ),
            "action_mask": gymnasium.spaces.MultiBinary(5),
        }
    )
    action_space = gymnasium.spaces.MultiDiscrete([3, 2], start=[-1, 0])

    def look(self):
        self.mask = np.int8([1, 1, 1, 1, 1])
        self.mask[self.np_random.integers(3)] = 0
        image = np.full((4, 4, 1), 255, np.uint8)
        return {"image": image, "more": (2, np.int8([0, 1])), "action_mask": self.mask.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        assert self.mask[action[0] + 1], "a forbidden action"
        best = np.flatnonzero(self.mask[:3])[-1] - 1
        reward = float(action[0] == best) + float(action[1])
        return self.look(), reward, True, False, {}


class Torso(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(self.width)(x))


CLOCK = "tests.probes:Clock"


def config_for(name="ppo", changes=None, **params):
    """A tiny agent on the Clock."""
    base = {
        "env": {"id": CLOCK, "params": params},
        "agent": {"name": name, "learning_rate": 0.01},
        "network": {"hidden": [8], "core_size": 4},
        "collect": {"num_envs": 2, "steps_per_env": 4},
        "stop": {"iterations": 4},
        "evaluate": {"episodes": 0},
    }
    if name in ("sac", "td3"):
        base["agent"]["target_tau"], base["env"]["kwargs"] = 1, {"continuous": True}
    if name in ("dqn", "sac", "td3"):
        base["agent"] |= {
            "warmup_env_steps": 0,
            "batch_size": 8,
            "replay_capacity": 20,
            "env_steps_per_update": 4,
            "target_every_env_steps": 6,
        }
    return load_config(base, changes)


def agent_for(name, changes=None, spec=None):
    """An agent in its regime with no env, and its settings."""
    config = config_for(name, changes)
    actor = make_actor(config, spec or EnvSpec(Box((1,)), Discrete((2,), (0,))))
    agent = make_regime(config, actor, Backend("cpu", planner_for(config).fixed_epochs()))
    settings = {
        k: jnp.float32(np.inf if v is None else values_of(v)[0]) for k, v in config.settings.items()
    }
    return agent, settings


def rollout_of(obs, carry_size=0, **fields):
    """`obs` is `[T, N]` numbers or `[T, N, F]`; the other fields default to a quiet episode."""
    obs = np.float32(obs)
    obs = obs[..., None] if obs.ndim == 2 else obs
    no = np.zeros(obs.shape[:2], bool)
    blank = Rollout(
        obs,
        no,
        np.zeros((*no.shape, carry_size), np.float32),
        np.int32(no)[..., None],
        np.float32(no),
        no,
        no,
        obs + 1,
        ~no,
    )
    given = {
        k: np.asarray(v, getattr(blank, k).dtype).reshape(getattr(blank, k).shape)
        for k, v in fields.items()
    }
    return jax.tree.map(jnp.asarray, blank._replace(**given))


def new_learner(regime, weights=None):
    return regime.init(jax.random.key(0), weights, collections.defaultdict(float))


def targets_of(regime, weights, rollout, settings):
    """What an agent of the epochs regime makes of a rollout."""
    targets = jax.jit(lambda *a: regime.targets(jax.random.key(0), *a)[2])
    return targets(Learner(weights, None), rollout, settings)


def ppo_samples(action, log_prob, value, advantage, target):
    return {"action": action, "mask": None, "log_prob": log_prob} | {
        "value": value,
        "advantage": advantage,
        "target": target,
    }


def with_params(agent, change):
    """A new learner whose parameters are `change(name, array)`."""
    learner = new_learner(agent)
    params = jax.tree.map_with_path(
        lambda path, x: jnp.broadcast_to(
            jnp.float32(change(jax.tree_util.keystr(path, simple=True, separator="/"), x)), x.shape
        ),
        agent.actor.params(learner.weights.flat),
    )
    flat = jnp.concatenate([x.ravel() for x in jax.tree.leaves(params)])
    return new_learner(agent, learner.weights._replace(flat=flat))


def flat_weights(run, member=0):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(run.policy(member).params)])
