"""`init_from` starts with the same actions and values, or is refused with the key that differs."""

import gymnasium
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members
from jaxrl.plan.batches import Builder
from jaxrl.plan.warm_start import first_weights
from jaxrl.results.policy import Policy
from tests.probes import Numbered, config_for

OBS, KEY = np.float32([[0], [1], [2]]), jax.random.key(0)


class Heater(Numbered):
    def __init__(self, low=16, high=26, pay=1.0, pixels=False):
        super().__init__(length=2)
        self.action_space, self.pay = gymnasium.spaces.Box(low, high, (1,)), pay
        if pixels:
            self.observation_space = gymnasium.spaces.Box(0, 255, (1,), np.uint8)

    def look(self):
        return super().look().astype(self.observation_space.dtype)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.pay * float(action[0]) ** 2, *rest


def trained(folder, name, changes):
    config = config_for(name, {"stop.iterations": 1, "runtime.devices": 1, **changes})
    data = config._given | {"env": {"id": Heater, "kwargs": {"pay": 1e-3}}}
    return jaxrl.train(data, out=folder / name, progress=False), data


@pytest.fixture(scope="module")
def ppo(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("runs"), "ppo", {})


@pytest.fixture(scope="module")
def td3(tmp_path_factory):
    keys = {"distribution": "categorical", "value_range": [0, 9], "num_atoms": 4}
    return trained(tmp_path_factory.mktemp("runs"), "td3", {"agent": keys})


def started(source, changes):
    """The policy with which a new run would start."""
    config = load_config(source[1], {"init_from": str(source[0].path), **changes})
    (batch,) = Builder().batches(members(config))
    weights = jax.tree.map(lambda x: x[0], first_weights(batch, print).weights)
    return Policy(batch.actor, weights, {}, batch.group.env.action_bounds({}))


@pytest.mark.parametrize("bounds", [{"high": 36}, {"low": -40, "high": 40}])
def test_a_gaussian_policy_acts_the_same_under_other_bounds(ppo, bounds):
    old, new = ppo[0].policy(), started(ppo, {"env.kwargs": bounds})
    drawn = old(OBS, key=KEY)[0]
    np.testing.assert_allclose(new(OBS)[0], old(OBS)[0], rtol=1e-5)
    np.testing.assert_allclose(new(OBS, key=KEY)[0].clip(16, 26), drawn, rtol=1e-5)
    np.testing.assert_array_equal(new.value(OBS), old.value(OBS))


@pytest.mark.parametrize("value", [0.5, 0])
def test_an_initial_log_std_that_is_set_replaces_the_learnt_one(ppo, value):
    assert started(ppo, {}).params["log_std"] == ppo[0].policy().params["log_std"] != 0
    assert started(ppo, {"agent.initial_log_std": value}).params["log_std"] == value


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.kwargs.high": 36}, r"env: .* bounds \[16.0\] to \[26.0\], and .* to \[36.0\]"),
        ({"env.kwargs.pixels": True}, "that run's observation space"),
        ({"agent.reward_scale": 0.1}, "agent.reward_scale 1"),
        ({"agent.value_range": [0, 90]}, r"agent.value_range \[0"),
        ({"agent.distribution": "quantile"}, "agent.distribution .?categorical"),
    ],
)
def test_what_would_change_the_meaning_of_the_weights_is_refused(td3, changes, message):
    with pytest.raises(jaxrl.ConfigError, match=f"init_from: .*{message}"):
        started(td3, changes)


def test_large_rewards_under_wide_bounds_are_blamed_on_the_bounds(td3, capsys):
    jaxrl.train(td3[1], {"env.kwargs": {"low": -100, "high": 100, "pay": 1}}, progress=False)
    (warning,) = [x for x in capsys.readouterr().err.splitlines() if "Rewards are" in x]
    assert "Narrow the bounds" in warning and "reward_scale" not in warning
