import contextlib

import numpy as np
import pytest

from jaxrl.envs.drawing import record_episode
from tests.envs import jax_envs, python_envs
from tests.envs.driving import assert_keeps_its_types, make, play

WALKS = {
    "gymnax": (jax_envs.Walk, {}),
    "resets itself": (jax_envs.Walk, {"wrappers": ["gymnax.wrappers.purerl:GymnaxWrapper"]}),
    "python": (python_envs.limited_walk, {}),
}


@pytest.mark.parametrize("walk", WALKS)
def test_rewards_are_summed_until_the_episode_ends(walk):
    env_id, settings = WALKS[walk]
    env = make(env_id, action_repeat=2, log_info=["double"], **settings)
    _, obs, outcome = play(env, [0, 0, 1, 0])
    assert env.time_limit({}) == 2  # the env's own limit is 3 steps
    assert outcome.reward.tolist() == [1 + 2, 3, 1, 1 + 2]
    assert outcome.next_obs[:, 0].tolist() == [2, 3, 1, 2] and obs[:, 0].tolist() == [2, 0, 0, 2]
    assert outcome.info["double"].tolist() == [4, 6, 2, 4]
    assert outcome.truncated.tolist() == [0, 1, 0, 0]
    assert outcome.terminated.tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("walk", [jax_envs.PaintedWalk, python_envs.PaintedWalk])
def test_limits_count_decisions_and_every_step_is_drawn(walk):
    env = make(walk, action_repeat=3, max_episode_steps=2)
    outcome = play(env, [0, 0])[2]
    assert (env.time_limit({}), env.capped(1).time_limit({})) == (2, 1)
    assert outcome.reward.tolist() == [6, 15] and outcome.truncated.tolist() == [0, 1]
    asked = []
    frames, total, _ = record_episode(env, {}, lambda obs: asked.append(obs[0]) or 0, 0, 9)
    assert (asked, len(frames), total) == ([0, 3], 7, 21)


def test_a_repeated_env_keeps_its_types():
    assert_keeps_its_types(make("Pendulum-v1", action_repeat=2))


def test_python_envs_stop_repeating_one_by_one():
    with contextlib.closing(make(python_envs.Walk, action_repeat=3).open(3)) as pool:
        pool.reset([0, 1, 2])
        obs, outcome = pool.step(np.array([0, 1, 0]), np.array([True, True, False]))
    assert outcome.reward.tolist() == [6, 1, 0] and outcome.terminated.tolist() == [0, 1, 0]
    assert outcome.next_obs[:, 0].tolist() == [3, 1, 0] and obs[:, 0].tolist() == [3, 0, 0]
