"""Small envs with known answers, and rules to play them by."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnax.environments import environment

from tests.envs import brax_envs


@struct.dataclass
class State(environment.EnvState):
    cue: jax.Array


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 4
    pay: float = 0.0


class Cue(environment.Environment):
    """Each episode draws a cue, which `hidden` always shows and `first` only at the start.

    It pays `pay` at each step, whatever is done. `sensors` says what else is observed.
    """

    default_params = Params()

    def __init__(self, box=False, sensors=None):
        self.box, self.sensors = box, sensors or {"hidden": 1, "first": 1}

    def action_space(self, params=None):
        return Box(2, 6, (1,)) if self.box else Discrete(2, start=5)

    def observation_space(self, params):
        if isinstance(self.sensors, int):
            return Box(-99, 99, (self.sensors,))
        return Dict(
            {name: Box(-99, 99, tuple(np.atleast_1d(n))) for name, n in self.sensors.items()}
        )

    def look(self, state):
        def entry(name, space):
            shown = state.cue * (state.time == 0) if name == "first" else state.cue
            return shown + 20 * jnp.arange(np.prod(space.shape), dtype=jnp.float32).reshape(
                space.shape
            )

        space = self.observation_space(None)
        return (
            entry("", space)
            if isinstance(space, Box)
            else {k: entry(k, x) for k, x in space.items()}
        )

    def reset_env(self, key, params):
        state = State(0, jnp.float32(jax.random.key_data(key)[1] >> 8 & 1) * 2 - 1)
        return self.look(state), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        info = {"action": jnp.float32(action).sum(), "time": state.time, "cue": state.cue}
        return self.look(state), state, params.pay, jnp.array(False), info


def choose(obs):
    return jnp.where(obs["hidden"][0] > 0, 6, 5)


def choose_in_python(obs):
    return 6 if obs["hidden"][0] > 0 else 5


def push(obs):
    return 4 + obs["hidden"]


class Luck(gymnasium.Env):
    """Pays a draw of its episode, `bonus` and the action. The action also uses up randomness."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self):
        self.bonus = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck = self.np_random.random()
        return np.float32([0]), {}

    def step(self, action):
        self.np_random.random(action)
        return (
            np.float32([0]),
            self.luck + self.bonus + float(action),
            True,
            False,
            {"bonus": self.bonus},
        )


def lucks(num_envs):
    return SyncVectorEnv([Luck] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)


class Bonus(brax_envs.Cart):
    """Brax's interface, with an attribute that every step pays, and one that none reads."""

    bonus, spare = 0, 1.0

    def step(self, state, action):
        return super().step(state, action).replace(reward=jnp.float32(self.bonus), done=1.0)
