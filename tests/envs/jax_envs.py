"""Small gymnax envs and wrappers with known answers."""

import gymnasium
import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper


@struct.dataclass
class State(environment.EnvState):
    start: float


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 3
    pay: float = 1.0
    bonus: int = 0
    width: int = 1
    negate: bool = False
    label: int = struct.field(pytree_node=False, default=0)


class Walk(environment.Environment):
    """Observes [steps taken, a random start] and pays the step number. Action 1 terminates."""

    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        # The key's own bits are random enough, and compile far faster than a draw.
        state = State(time=0, start=(jax.random.key_data(key)[1] >> 8) / 2**24)
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        reward = jnp.where(~params.negate, 1, -1) * state.time * params.pay + params.bonus
        return self.get_obs(state), state, reward, action == 1, {"double": 2 * state.time}

    def get_obs(self, state, params=None, key=None):
        return jnp.array([state.time, state.start], jnp.float32)

    def action_space(self, params):
        return spaces.Discrete(2)


def walk_with_params():
    return Walk(), Params()


class Wide(Walk):
    def reset_env(self, key, params):
        return jnp.zeros(params.width), super().reset_env(key, params)[1]

    def step_env(self, key, state, action, params):
        return jnp.zeros(params.width), *super().step_env(key, state, action, params)[1:]


class OldParts(Walk):
    """The older `step_env`, whose `done` includes the limit."""

    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return obs, state, reward, done | self.is_terminal(state, params), info

    def is_terminal(self, state, params):
        return state.time >= params.max_steps_in_episode


class OldWalk:
    """The whole older API, without gymnax's base class."""

    default_params = Params()

    def reset_env(self, key, params):
        return Walk().reset_env(key, params)

    reset = reset_env

    def step_env(self, key, state, action, params):
        return OldParts().step_env(key, state, action, params)

    def step(self, key, state, action, params):
        key, reset_key = jax.random.split(key)
        *stepped, reward, done, info = self.step_env(key, state, action, params)
        fresh = list(self.reset_env(reset_key, params))
        return *jax.tree.map(lambda a, b: jnp.where(done, a, b), fresh, stepped), reward, done, info

    def action_space(self, params):
        return spaces.Discrete(2)


class OldPassThrough(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, done, info = self._env.step(key, state, action, params)
        return obs, state, reward, done, info


class Stale(GymnaxWrapper):
    """Scales the observation and forgets the final one."""

    def __init__(self, env, scale=10):
        super().__init__(env)
        self.scale = scale

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return self.scale * obs, state

    def step(self, key, state, action, params=None):
        obs, *rest = self._env.step(key, state, action, params)
        return self.scale * obs, *rest


class OldScaled(Stale):
    def step(self, key, state, action, params=None):
        obs, state, reward, done, info = self._env.step(key, state, action, params)
        return self.scale * obs, state, reward, done, info


class Masked(Walk):
    def __init__(self, mask=((1, 0), (0, 1, 1))):
        self.mask = mask

    def get_obs(self, state, params=None, key=None):
        return {"action_mask": tuple(map(jnp.array, self.mask)), "time": state.time}

    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action[0], params)

    def observation_space(self, params):
        return gymnasium.spaces.Dict(time=gymnasium.spaces.Discrete(9, start=-1))

    def action_space(self, params):
        return gymnasium.spaces.MultiDiscrete([2, 3], start=[0, 4])


class Faulty(Walk):
    def __init__(self, fault):
        self.fault = fault

    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return {
            "four": (obs, state, reward, done),
            "shape": (obs[:1], state, reward, done, info),
            "state": (obs, state.replace(start=obs), reward, done, info),
            "nan": (obs * jnp.nan, state, reward, done, info),
            "vector": (obs, state, obs, done, info),
        }[self.fault]


class PaintedWalk(Walk):
    def render(self, state, params):
        return (jnp.arange(240) <= state.time)[:, None] * jnp.ones((240, 240))
