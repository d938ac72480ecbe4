import sys

import jax
import numpy as np
import pytest

from jaxrl.core.spaces import Box, Discrete
from jaxrl.envs.drawing import record_episode
from jaxrl.envs.suites import MODULES, NAMES
from jaxrl.errors import ConfigError
from tests.envs.driving import assert_keeps_its_types, make, play


@pytest.mark.parametrize("suite", NAMES)
def test_a_missing_suite_names_its_extra(suite, monkeypatch):
    monkeypatch.setitem(sys.modules, MODULES.get(suite, suite), None)
    with pytest.raises(ConfigError, match=rf'^env.id: .*pip install "\.\[{suite}\]"'):
        make(f"{suite}:anything")


@pytest.mark.suites
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("brax:inverted_pendulum", {"max_episode_steps": 2}),
        ("playground:CartpoleBalance", {"kwargs": {"episode_length": 2}}),
        ("navix:Navix-Empty-Random-8x8-v0", {"kwargs": {"max_steps": 2}}),
        ("jumanji:RubiksCube-v0", {"kwargs": {"time_limit": 2}}),
        ("craftax:Craftax-Classic-Symbolic-v1", {"params": {"max_timesteps": 2}}),
    ],
)
def test_the_time_limit_is_a_truncation(name, settings):
    env = make(name, **settings)
    assert_keeps_its_types(env)
    params = dict.fromkeys(env.traced_params, 2.0)
    first, obs, outcome = play(env, np.zeros((4, *env.spec.action.shape)), params)
    assert env.time_limit(params) == 2
    assert outcome.truncated.tolist() == [0, 1, 0, 1]
    assert not outcome.terminated.any()
    first, obs, final = (jax.tree.leaves(tree)[0] for tree in (first, obs, outcome.next_obs))
    assert (obs[0] == final[0]).all() and (obs[1] != final[1]).any()
    assert (obs[1] != first).any() and (obs[1] != obs[3]).any()


@pytest.mark.suites
def test_a_fallen_brax_pendulum_terminates():
    _, obs, outcome = play(make("brax:inverted_pendulum"), np.ones((20, 1)))
    end = outcome.terminated.argmax()
    assert abs(outcome.next_obs[end, 1]) > 0.2 > abs(obs[end, 1])
    assert not outcome.truncated.any()


@pytest.mark.suites
def test_the_navix_goal_terminates():
    env = make("navix:Navix-Empty-5x5-v0")
    assert env.spec.observation == Box((5, 5, 3), "uint8", pixels=False)
    _, _, outcome = play(env, [2, 2, 1, 2, 2])
    assert outcome.terminated.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.suites
def test_a_joint_jumanji_mask_becomes_one_choice():
    env = make("jumanji:Minesweeper-v0")
    assert env.spec.masked and env.spec.action == Discrete((100,), (0,))
    _, _, outcome = play(env, [37])
    assert np.flatnonzero(~outcome.next_obs["action_mask"][0]).tolist() == [37]
    assert outcome.next_obs["board"][0, 3, 7] >= 0


@pytest.mark.suites
def test_a_snake_that_hits_the_wall_terminates():
    _, _, outcome = play(make("jumanji:Snake-v1"), [0] * 12)
    assert outcome.terminated.any() and not outcome.truncated.any()


@pytest.mark.suites
@pytest.mark.parametrize("name", ["navix:Navix-Empty-5x5-v0", "jumanji:Snake-v1"])
def test_drawing(name):
    frames, *_ = record_episode(make(name), {}, lambda obs: np.int32(0), seed=0, max_steps=1)
    assert (frames[0] != frames[1]).any()


def episode_wrapper(length):
    kwargs = {"episode_length": length, "action_repeat": 2}
    return {"id": "brax.envs.wrappers.training:EpisodeWrapper", "kwargs": kwargs}


@pytest.mark.suites
@pytest.mark.parametrize(("limit", "length"), [(None, 4), (2, 2), (6, 6)])
def test_braxs_episode_wrapper_truncates_at_the_limit_in_force(limit, length):
    stack = [episode_wrapper(8), "brax.envs.wrappers.training:AutoResetWrapper"]
    env = make("brax:fast", wrappers=stack, max_episode_steps=limit, log_info=["truncation"])
    first, _, outcome = play(env, np.ones((12, 1)))
    ends = (np.arange(1, 13) % length == 0).tolist()
    assert env.time_limit({}) == length
    assert outcome.truncated.tolist() == outcome.info["truncation"].tolist() == ends
    assert not outcome.terminated.any()
    assert (outcome.next_obs[length - 1] != first).all()


@pytest.mark.suites
def test_a_fall_beneath_braxs_episode_wrapper_terminates():
    env = make("brax:inverted_pendulum", wrappers=[episode_wrapper(4000)])
    _, _, outcome = play(env, np.ones((20, 1)))
    assert env.time_limit({}) == 2000
    assert outcome.terminated.any() and not outcome.truncated.any()


@pytest.mark.suites
def test_the_suites_own_envs_see_a_shorter_limit():
    craftax = make(
        "craftax:Craftax-Classic-Symbolic-v1", max_episode_steps=2, log_info=["discount"]
    )
    _, _, outcome = play(craftax, [0, 0])
    assert outcome.info["discount"].tolist() == [1, 0]  # Craftax logs its score where this is 0
    assert outcome.truncated.tolist() == [0, 1]
    assert make("navix:Navix-Empty-5x5-v0", max_episode_steps=2).simulator.env.max_steps == 2
