import contextlib

import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl.core.spaces import Box, Discrete
from jaxrl.errors import ConfigError, EnvError, JaxrlError
from tests.envs import python_envs
from tests.envs.driving import make, play
from tests.probes import config_for

ALL = np.ones(3, bool)


def stay(pool, steps):
    return [pool.step(np.zeros(3, np.int32), ALL) for _ in range(steps)]


def test_every_observation_space():
    env = make(python_envs.Mixed)
    assert env.spec.observation == {
        "bits": Box((2,), "bool"),
        "image": Box((2, 2, 1), "uint8", pixels=True),
        "parts": (Discrete((3,), (-1,)), Discrete((2, 3), (0, 0), (2,))),
        "wide": Box(()),
    }
    first, _, outcome = play(env, [6])
    assert [leaf.dtype for leaf in jax.tree.leaves(first)] == ["?", "u1", "i4", "i4", "f4"]
    assert [leaf.sum() for leaf in jax.tree.leaves(first)] == [1, 800, -1, 3, 0.5]
    assert outcome.reward.tolist() == [6]


@pytest.mark.parametrize(
    ("space", "action", "total"),
    [
        (spaces.MultiDiscrete([2, 3], start=[1, 1]), [2, 3], 5),
        (spaces.MultiBinary(2), [1, 1], 2),
        (spaces.Box(-1, 2, (2, 1), np.float64), [[0.5], [2]], 2.5),
        (spaces.Box(0, 9, (1,), np.int64), [3], 3),
    ],
)
def test_every_action_space(space, action, total):
    assert play(make(python_envs.Mixed(space)), [action])[2].reward.tolist() == [total]


def test_an_inactive_env_is_not_touched():
    with contextlib.closing(make(python_envs.Walk, log_info=["double"]).open(3)) as pool:
        first = pool.reset([0, 1, 2])
        obs, outcome = pool.step(np.array([0, 1, 0]), np.array([True, False, True]))
    assert first[:, 0].tolist() == [0, 0, 0]
    assert obs[1].tolist() == outcome.next_obs[1].tolist() == first[1].tolist()
    assert outcome.reward.tolist() == [1, 0, 1]
    assert not outcome.terminated.any()
    np.testing.assert_array_equal(outcome.info["double"], [2, np.nan, 2])


@pytest.mark.parametrize("source", ["observation", "method", "info"])
def test_masks(source):
    env = make(python_envs.Masked(source), max_episode_steps=2)
    first, obs, outcome = play(env, [0, 1])
    assert env.spec.masked and "masked" in env.notes[0]
    assert first["action_mask"].tolist() == obs["action_mask"][1].tolist() == [1, 0, 0]
    assert outcome.next_obs["action_mask"].tolist() == [[0, 1, 0], [0, 0, 1]]
    assert outcome.next_obs["observation"][:, 0].tolist() == [1, 2]
    assert not make(python_envs.Masked(source), use_action_mask=False).spec.masked
    with pytest.raises(ConfigError, match="mask allows nothing"):
        play(make(python_envs.Masked(source)), [0, 1, 2])


@pytest.mark.parametrize(("walk", "workers"), [(python_envs.Walk, 0), (python_envs.GlobalWalk, 2)])
def test_a_restored_pool_continues_exactly(walk, workers):
    with contextlib.closing(make(walk, max_episode_steps=3).open(3)) as pool:
        pool.reset([0, 1, 2])
        obs, _ = stay(pool, 2)[-1]
        saved, expected = pool.save(), stay(pool, 5)
    with contextlib.closing(make(walk, max_episode_steps=3, workers=workers).open(3)) as pool:
        assert pool.restore(saved)
        np.testing.assert_array_equal(pool.step(np.zeros(3, np.int32), ~ALL)[0], obs)
        np.testing.assert_equal(stay(pool, 5), expected)


@pytest.mark.parametrize("walk", [python_envs.EzWalk, python_envs.LockedWalk])
def test_an_env_that_cannot_be_saved_says_so(walk):
    with contextlib.closing(make(walk).open(1)) as pool:
        pool.reset([0])
        assert pool.save() is None


@pytest.mark.parametrize("workers", [0, 1])
def test_an_env_that_cannot_be_read_back_starts_again(workers):
    with contextlib.closing(make(python_envs.Proxy, workers=workers).open(3)) as pool:
        first = pool.reset([0, 1, 2])
        stay(pool, 2)
        assert not pool.restore(pool.save())
        np.testing.assert_array_equal(pool.reset([0, 1, 2]), first)


def test_a_run_whose_envs_cannot_be_read_back_resumes_with_a_warning(tmp_path, capsys):
    changes = {"env.id": "tests.envs.python_envs:Proxy", "stop.iterations": 1}
    jaxrl.train(config_for("ppo", changes), out=tmp_path, progress=False)
    run = jaxrl.train(tmp_path, {"stop.iterations": 2}, out=tmp_path, resume=True, progress=False)
    assert run.summary[0]["env_steps"] == 16
    assert "episodes start again" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("walk", [python_envs.Licensed, python_envs.Reconnecting])
def test_restoring_neither_claims_nor_releases_a_resource_twice(walk):
    with contextlib.closing(make(walk).open(1)) as pool:
        pool.reset([0])
        assert pool.restore(pool.save())
        assert python_envs.Licensed.taken == 1
    assert python_envs.Licensed.taken == 0


@pytest.mark.parametrize(("at", "workers"), [(None, 0), (0, 0), (1, 0), (2, 0), (2, 1)])
def test_sys_exit_is_an_error(at, workers):
    """In the constructor, in reset, in the trial step, and later."""
    with pytest.raises(JaxrlError, match=r"(?s)sys.exit\(0\).*SystemExit"):
        settings = {"kwargs": {"fault": "sys.exit", "at": at}, "workers": workers}
        play(make(python_envs.Faulty, **settings), [0, 0])


@pytest.mark.parametrize("walk", [python_envs.Walk, python_envs.GlobalWalk])
def test_the_seed_decides_the_rollout(walk):
    a, b, c = (play(make(walk), [1, 1], seed=seed)[1].tolist() for seed in (1, 1, 2))
    assert a == b != c


@pytest.mark.parametrize(
    ("fault", "at", "message"),
    [
        ("no info", 0, "reset returned .* no info"),
        ("nan", 0, "reset returned an observation with NaN"),
        ("nan", 1, "step returned a reward with NaN"),
        ("four", 1, "step returned 4 values"),
        ("dtype", 1, "step returned an observation of dtype <U1"),
        ("vector", 1, r"step returned an array of shape \(2,\) as reward"),
        ("none", 3, "step returned a NoneType as reward"),
        ("shape", 3, r"step returned an observation of shape \(1,\).*shape \(2,\)"),
    ],
)
def test_a_breach_is_named(fault, at, message):
    with pytest.raises(ConfigError, match=f"^env.id: {message}"):
        play(make(python_envs.Faulty(fault, at)), [0] * at if at > 1 else [])


def test_a_later_nan_passes_through():
    _, _, outcome = play(make(python_envs.Faulty("nan", 2)), [0, 0])
    np.testing.assert_array_equal(outcome.reward, [1, np.nan])


def test_an_exception_keeps_its_traceback():
    with pytest.raises(EnvError, match=r"(?s)in explode.*RuntimeError: the market is closed"):
        play(make(python_envs.Faulty("raise", 2)), [0, 0])


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("gymnasium:CartPol-v1", {}, "^env.id: .*Did you mean CartPole-v1"),
        ("gymnasium:CartPole-v7", {}, "^env.id: .*Did you mean CartPole-v"),
        ("gymnasium:Pendulum-v1", {"kwargs": {"gg": 1}}, r"^env.kwargs.gg: .*Did you mean g\?"),
        ("gymnasium:Pendulum-v1", {"params": {"gg": 1}}, "^env.params.gg: .*env.kwargs.gg"),
        (python_envs.Walk, {"log_info": ["duble"]}, "^env.log_info: .*Did you mean double"),
        (python_envs.Walk(), {"kwargs": {"a": 1}}, "^env.kwargs: .*built already"),
        (python_envs.Mixed(spaces.Text(3)), {}, "^env.id: the action space .*not supported"),
    ],
)
def test_bad_input_is_named(env_id, settings, message):
    with pytest.raises(ConfigError, match=message):
        make(env_id, **settings)
