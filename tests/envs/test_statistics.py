"""An env that scales by running statistics is refused, however it is written. No other is."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnax.wrappers.purerl import GymnaxWrapper

from jaxrl.errors import ConfigError
from tests.envs import brax_envs, jax_envs
from tests.envs.driving import make, of_an_earlier_release


class Bit(gymnasium.Env):
    """Shows 50 or 51, and pays 1 for the action that matches."""

    action_space = spaces.Discrete(2)

    def __init__(self, dtype="float32"):
        self.observation_space = spaces.Box(0, 99, (1,), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return self.seen(), {}

    def step(self, action):
        return self.seen(), float(action == self.bit), True, False, {}

    def seen(self):
        return np.array([50 + self.bit], self.observation_space.dtype)


class SelfScaling(Bit):
    var = 1.0

    def seen(self):
        self.var += (super().seen()[0] ** 2 - self.var) / 10
        return np.float32(super().seen() / self.var**0.5)


class Centring(gymnasium.ObservationWrapper):
    level = 0.0

    def observation(self, obs):
        self.level += (obs.mean() - self.level) / 10
        return np.float32(obs - self.level)


class ByLargest(gymnasium.RewardWrapper):
    most = 1.0

    def reward(self, reward):
        self.most = max(self.most, abs(reward))
        return reward / self.most


class Drifting(gymnasium.ObservationWrapper):
    """Remembers its episodes and has noise of its own, but no statistics."""

    def __init__(self, env):
        super().__init__(env)
        self.rng, self.calls = np.random.default_rng(), 0

    def observation(self, obs):
        self.calls += 1
        return np.float32(obs + self.calls / 100 + self.rng.normal(0, 0.1))


def normalised():
    return wrappers.NormalizeObservation(Bit())


def frozen():
    env = normalised()
    env.update_running_mean = False
    return env


def bits(num_envs):
    return SyncVectorEnv([Bit] * num_envs)


@struct.dataclass
class Kept:
    size: float
    env_state: jax_envs.State


class JaxScaling(GymnaxWrapper):
    def __init__(self, env, index, rate=0.1):
        super().__init__(env)
        self.index, self.rate = index, rate

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return obs, Kept(1.0, state)

    def step(self, key, state, action, params=None):
        *results, done, cut, info = self._env.step(key, state.env_state, action, params)
        size = state.size + self.rate * (jnp.abs(results[self.index]).max() - state.size)
        results[self.index] /= size
        if self.index == 0:
            info["final_observation"] /= size
        return results[0], Kept(size, results[1]), results[2], done, cut, info


class BraxScaling:
    action_size = 1

    def __init__(self, env):
        self.env = env

    def reset(self, rng):
        return self.env.reset(rng).replace(info={"var": 0.5})

    def step(self, state, action):
        state = self.env.step(state, action)
        var = 0.9 * state.info["var"] + 0.1 * state.reward**2
        return state.replace(reward=state.reward / var**0.5, info={"var": var})


def jax_scaling(**kwargs):
    return [{"id": JaxScaling, "kwargs": kwargs}]


@pytest.mark.parametrize(
    ("env_id", "stack", "scaled"),
    [
        (normalised, [], "observations"),
        (lambda: Bit("uint8"), [wrappers.NormalizeObservation], "observations"),
        (lambda num_envs: SyncVectorEnv([normalised] * num_envs), [], "observations"),
        (bits, [wrappers.vector.NormalizeObservation], "observations"),
        (Bit, [Centring], "observations"),
        (SelfScaling, [], "observations"),
        (lambda: JaxScaling(jax_envs.Walk(), 0), [], "observations"),
        (Bit, [wrappers.NormalizeReward, wrappers.RecordEpisodeStatistics], "rewards"),
        (bits, [wrappers.vector.NormalizeReward], "rewards"),
        (Bit, [ByLargest], "rewards"),
        (jax_envs.Walk, jax_scaling(index=2), "rewards"),
        (brax_envs.Cart, [BraxScaling], "rewards"),
    ],
)
def test_running_statistics_are_refused(env_id, stack, scaled):
    with pytest.raises(ConfigError, match=f"^env.*agent.normalize_{scaled}") as refusal:
        make(env_id, wrappers=stack)
    assert str(refusal.value).count("running statistics") == 1


def test_they_are_found_in_other_processes():
    with pytest.raises(ConfigError, match="NormalizeObservation scales observations"):
        make(lambda: AsyncVectorEnv([normalised] * 2, context="forkserver"))


@pytest.mark.parametrize(
    ("env_id", "stack"),
    [
        (frozen, []),
        (Bit, [Drifting]),
        (Bit, [{"id": wrappers.FrameStackObservation, "kwargs": {"stack_size": 12}}]),
        (Bit, [{"id": wrappers.ClipReward, "kwargs": {"max_reward": 1}}]),
        (jax_envs.Walk, jax_scaling(index=0, rate=0)),
    ],
)
def test_other_wrappers_pass(env_id, stack):
    assert not make(env_id, wrappers=stack).warnings


def test_a_run_that_began_with_such_a_wrapper_still_opens():
    (warning,) = of_an_earlier_release(normalised).warnings
    assert "agent.normalize_observations" in warning
