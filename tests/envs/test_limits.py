"""One time limit, which the env and all its wrappers see; and no library's limit is a death."""

import contextlib

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnax.wrappers.gym import GymnaxToGymWrapper
from gymnax.wrappers.purerl import GymnaxWrapper

from tests.envs import jax_envs, python_envs
from tests.envs.driving import make, play

TIME = {"id": wrappers.TimeAwareObservation, "kwargs": {"normalize_time": True}}
STATISTICS = wrappers.RecordEpisodeStatistics


class Twice(gymnasium.Wrapper):
    """Repeats each action, and takes a step of its own in each reset."""

    def reset(self, **options):
        self.env.reset(**options)
        return self.env.step(0)[0], {}

    def step(self, action):
        first = self.env.step(action)
        return first if first[2] or first[3] else self.env.step(action)


class Peeking(gymnasium.Wrapper):
    def step(self, action):
        self.env.draw()  # which no other wrapper would forward
        return self.env.step(action)


def wrapped_already():
    return STATISTICS(
        wrappers.TimeAwareObservation(python_envs.limited_walk(), normalize_time=True)
    )


@pytest.mark.parametrize("limit", [2, 4])
@pytest.mark.parametrize(
    ("env_id", "stack"),
    [
        ("gymnasium:tests.envs.python_envs:LimitedWalk-v0", [TIME, STATISTICS]),
        (python_envs.limited_walk, [STATISTICS, TIME]),
        (python_envs.Walk, [Peeking, STATISTICS, TIME]),
        (wrapped_already, []),
    ],
)
def test_gymnasiums_wrappers_see_the_limit(env_id, stack, limit):
    env = make(env_id, wrappers=stack, max_episode_steps=limit, log_info=["episode.l"])
    _, _, outcome = play(env, [0] * 8)
    counts = np.arange(8) % limit + 1
    assert env.time_limit({}) == limit
    assert outcome.next_obs[:, -1].tolist() == (counts / limit).tolist()
    assert outcome.truncated.tolist() == (counts == limit).tolist()
    assert outcome.info["episode.l"][outcome.truncated].tolist() == [limit] * (8 // limit)


def test_the_limit_counts_the_agents_steps_and_reaches_beneath_a_repeat():
    settings = {"wrappers": [STATISTICS, Twice], "log_info": ["episode.l"]}
    _, _, outcome = play(make(python_envs.limited_walk, max_episode_steps=3, **settings), [0] * 6)
    assert outcome.next_obs[:, 0].tolist() == [3, 5, 7] * 2
    assert outcome.info["episode.l"][outcome.truncated].tolist() == [7, 7]


def test_the_shared_limit_survives_a_checkpoint():
    env = make(wrapped_already, max_episode_steps=4, log_info=["episode.l"])
    step = (np.zeros(1, int), np.ones(1, bool))
    with contextlib.closing(env.open(1)) as pool, contextlib.closing(env.open(1)) as other:
        pool.reset([0])
        pool.step(*step)
        assert other.restore(pool.save())
        outcome = [other.step(*step)[1] for _ in range(3)][-1]
    assert (outcome.truncated[0], outcome.info["episode.l"][0]) == (True, 4)


class Progress(jax_envs.Walk):
    def step_env(self, key, state, action, params):
        *result, _ = super().step_env(key, state, action, params)
        return *result, {"left": params.max_steps_in_episode - state.time - 1}

    def observation_space(self, params):
        return jax_envs.spaces.Box(0, 9, (2,))


class OwnRule(Progress):
    def is_truncated(self, state, params):
        return state.time > params.max_steps_in_episode


class JaxTwice(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        first = self._env.step(key, state, action, params)
        second = self._env.step(key, first[1], action, params)
        return jax.tree.map(lambda a, b: jnp.where(first[3] | first[4], a, b), first, second)


@pytest.mark.parametrize(("stack", "left"), [([], [1, 0]), ([JaxTwice], [2, 0])])
def test_a_gymnax_env_sees_a_shorter_limit(stack, left):
    env = make(Progress, max_episode_steps=2, wrappers=stack, log_info=["left"])
    _, _, outcome = play(env, [0] * 4)
    assert outcome.info["left"].tolist() == left * 2
    assert outcome.truncated.tolist() == [0, 1, 0, 1]


def test_a_gymnax_wrapper_sees_a_shorter_limit():
    key, stack = "returned_episode_returns", ["gymnax.wrappers:LogWrapper"]
    env = make(jax_envs.Walk, max_episode_steps=2, wrappers=stack, log_info=[key])
    assert play(env, [0, 0])[2].info[key].tolist() == [0, 3]


def test_the_cap_on_evaluation_lengthens_nothing():
    assert play(make(OwnRule).capped(100), [0] * 4)[2].truncated.tolist() == [0, 0, 0, 1]
    for env in (make(OwnRule), make(python_envs.Walk)):
        assert play(env.capped(2), [0] * 2)[2].truncated.tolist() == [0, 1]


class FromGym(python_envs.Walk):
    def step(self, action):
        obs, reward, terminated, _, _ = super().step(action)
        cut = obs[0] == 2 and not terminated
        return obs, reward, terminated or cut, False, {"TimeLimit.truncated": cut}


class FromBrax(jax_envs.Walk):
    def step_env(self, key, state, action, params):
        obs, state, reward, terminated, _ = super().step_env(key, state, action, params)
        cut = (state.time == 2) & ~terminated
        return obs, state, reward, terminated | cut, {"truncation": jnp.float32(cut)}


@pytest.mark.parametrize("walk", [FromGym, FromBrax])
def test_a_limit_that_only_info_reports_is_a_truncation(walk):
    _, _, outcome = play(make(walk), [0, 0, 0, 1])
    assert outcome.truncated.tolist() == [0, 1, 0, 0]
    assert outcome.terminated.tolist() == [0, 0, 0, 1]


class Counted(python_envs.Walk):
    """Observes the episode's number in place of a random start."""

    episodes = 0

    def draw(self):
        self.episodes += 1
        return self.episodes


def vector(mode):
    def single():
        return wrappers.TransformObservation(wrappers.TimeLimit(Counted(), 3), np.copy, None)

    return SyncVectorEnv([single], autoreset_mode=mode)


@pytest.mark.parametrize("limit", [None, 2, 4])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_of_one_gives_its_true_final_observation(mode, limit):
    env = make(vector, kwargs={"mode": mode}, max_episode_steps=limit, log_info=["double"])
    _, obs, outcome = play(env, [[0]] * 8)
    episode, time = np.divmod(np.arange(8), limit or 3)
    assert outcome.next_obs[:, 0].tolist() == np.stack([time + 1, episode + 1], 1).tolist()
    assert outcome.info["double"].tolist() == (2 * time + 2).tolist()
    assert obs[outcome.truncated, 0, 0].tolist() == [0] * (8 // (limit or 3))


def test_an_env_that_resets_itself_gives_its_true_final_observation():
    env = make(lambda: GymnaxToGymWrapper(Progress(), jax_envs.Params(), seed=0))
    assert play(env, [0, 0, 0])[2].next_obs[:, 0].tolist() == [1, 2, 3]
