"""Each seed gets episodes of its own, also from an env that takes its seed when it is built."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import jaxrl
from jaxrl.config.sweeps import members
from jaxrl.errors import ConfigError
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.groups import make_groups
from tests.envs.driving import make
from tests.probes import config_for


class Stream(gymnasium.Env):
    """Observes draws from a generator that only the constructor seeds."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, seed=42):
        self.draws = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        return self.draws.random(1, np.float32), {}

    def step(self, action):
        return self.draws.random(1, np.float32), 1.0, False, True, {}


class Days(Stream):
    """Goes through its data in order."""

    def __init__(self):
        self.day = 0

    def reset(self, *, seed=None, options=None):
        self.day += 1
        return np.float32([self.day / 1000]), {}

    def step(self, action):
        return np.float32([0]), 1.0, True, False, {}


class Maze(Stream):
    """Its own seed chooses the task, and that of `reset` the start."""

    def __init__(self, seed=7):
        self.layout = seed

    def reset(self, *, seed=None, options=None):
        self.draws = self.draws if seed is None else np.random.default_rng(seed)
        return np.float32([self.layout + self.draws.random()]), {}


def make_gymnasium(task_id, **kwargs):
    """As envpool's function of this name, which takes everything as keywords."""
    count, seed = kwargs.get("num_envs", 1), kwargs.get("seed", 42)
    return SyncVectorEnv([lambda i=i: Stream(seed + i) for i in range(count)])


def pool(num_envs, seed=42):
    return make_gymnasium("Stream", num_envs=num_envs, seed=seed)


def assert_follows_its_seeds(env):
    with contextlib.closing(env.open(4, members=2)) as envs:
        first, other, again = (envs.reset(np.arange(4) * 100 + n)[:, 0] for n in (0, 50, 0))
    assert len({*first, *other}) == 8 and first.tolist() == again.tolist()
    assert env.seed_fault is None


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        (pool, {}),
        (make_gymnasium, {"task_id": "Stream"}),
        (Stream, {}),
        (lambda seed: Stream(seed), {}),
    ],
)
def test_a_factory_that_takes_a_seed_gets_one(env_id, kwargs):
    assert_follows_its_seeds(make(env_id, kwargs=kwargs))


def test_a_seed_that_chooses_the_task_of_a_single_env_is_left_alone():
    with contextlib.closing(make(Maze).open(2)) as envs:
        assert envs.reset([0, 1]).astype(int).tolist() == [[7], [7]]


def groups_of(env, seeds):
    return make_groups(members(config_for("ppo", {"env": env, "num_seeds": seeds})), EnvCache())


@pytest.mark.parametrize(
    "env",
    [
        {"id": lambda: Stream()},
        {"id": lambda num_envs: pool(num_envs)},
        {"id": pool, "kwargs": {"seed": 1}},
    ],
)
def test_an_env_that_ignores_its_seed_is_not_passed_off_as_several(env):
    assert len(groups_of(env, 1)) == 1
    with pytest.raises(ConfigError, match="the same whatever seed"):
        groups_of(env, 2)


def test_an_env_that_is_deterministic_by_design_serves_several_seeds():
    (group,) = groups_of({"id": Days}, 2)
    assert not group.env.warnings


@pytest.mark.suites
def test_envpool_itself():
    env = {"id": "envpool:make_gymnasium", "kwargs": {"task_id": "CartPole-v1"}}
    built = make(env["id"], kwargs=env["kwargs"])
    assert_follows_its_seeds(built)
    assert built.time_limit({}) == 500
    changes = {"env": env, "num_seeds": 2, "collect.num_envs": 12, "stop.iterations": 2}
    summary = jaxrl.train(config_for("ppo", changes), progress=False).summary
    assert [member["iterations"] for member in summary] == [2, 2]
