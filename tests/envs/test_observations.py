"""The network sees what the env returned, or the run says why not."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import jaxrl
from jaxrl.config.sweeps import members
from jaxrl.core import spaces
from jaxrl.errors import ConfigError
from jaxrl.plan.batches import Builder
from jaxrl.plan.description import make_plan
from jaxrl.plan.env_cache import EnvCache
from jaxrl.plan.explanation import explain
from jaxrl.plan.groups import make_groups
from jaxrl.plan.interface import interface_warnings
from tests.envs import jax_envs
from tests.envs.driving import make, play
from tests.probes import agent_for, config_for


class Constant(gymnasium.Env):
    """Shows `value` everywhere. With `late`, only once the start-up trial is over."""

    def __init__(self, value=200, shape=(2,), dtype="uint8", high=255, late=False, reach=None):
        self.observation_space = Box(0, high, tuple(shape), np.dtype(dtype))
        self.action_space = Box(-reach, reach, (1,)) if reach else gymnasium.spaces.Discrete(2)
        self.obs, self.late = np.full(shape, value, dtype), late

    def reset(self, *, seed=None, options=None):
        self.shown = self.obs * (not self.late or seed != 0)
        return self.shown, {}

    def step(self, action):
        return self.shown, 1.0, False, False, {}


def config_of(changes=None, **kwargs):
    return config_for("ppo", {"env": {"id": Constant, "kwargs": kwargs}, **(changes or {})})


def warned(config):
    return " ".join(interface_warnings(config, EnvCache().get(config)))


class IntegerStart(jax_envs.Walk):
    def reset_env(self, key, params):
        return jnp.array([0]), super().reset_env(key, params)[1]

    def step_env(self, key, state, action, params):
        obs, *rest = super().step_env(key, state, action, params)
        return obs[:1] / 2, *rest


def test_an_integer_first_observation_rounds_no_later_one():
    first, _, outcome = play(make(IntegerStart), [0, 0, 0])
    assert [*first, *outcome.next_obs[:, 0]] == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize(("dtype", "value"), [("int64", 2**40), ("uint32", 2**32 - 256)])
def test_integers_beyond_int32_keep_their_size(dtype, value):
    env = make(Constant(value, dtype=dtype, high=value))
    assert play(env, [0])[1].tolist() == [[value, value]]


@pytest.mark.parametrize(
    ("space", "value", "found"),
    [
        (spaces.Box((1,), "uint8"), [0.5], "that holds 0.5: whole numbers from 0 to 255"),
        (spaces.Box((1,), "uint8"), [256], "that holds 256: whole numbers from 0 to 255"),
        (spaces.Box((1,), "bool"), [2], "that holds 2: whole numbers from 0 to 1"),
        (spaces.Box((1,)), [[1.0]], "of shape (1, 1): shape (1,)"),
        (spaces.Discrete((3,), (-1,)), 2, "that holds 2: values from -1 to 1"),
        (spaces.Discrete((3,), (-1,)), -1.0, ""),
        (spaces.Box((1,), "int32"), [7.0], ""),
    ],
)
def test_the_one_check_of_a_value_against_a_space(space, value, found):
    assert ": ".join(spaces.misfit(space, np.array(value)) or ()) == found


def test_values_whose_square_overflows_are_named_as_the_cause(capsys):
    changes = {"agent.normalize_observations": True}
    config = config_of(changes, value=1e20, dtype="float64", high=np.inf)
    assert "reach 1e+20, whose square" in warned(config)
    jaxrl.train(config, progress=False)
    divergence = " ".join(capsys.readouterr().err.split()).partition("diverged")[2]
    assert "reach 1e+20, whose square" in divergence and "learning_rate" not in divergence


@pytest.mark.parametrize(
    ("setting", "high", "expected"),
    [("auto", 255, 0.04), (False, 255, 10), ("auto", 10, 10), (True, 10, 0.04)],
)
def test_scale_images(setting, high, expected):
    spec = make(Constant(10, high=high)).spec
    actor = agent_for("ppo", {"network.scale_images": setting}, spec)[0].actor
    assert actor.encoded(np.uint8([10, 10]), {}).tolist() == pytest.approx([expected] * 2, 0.02)


def test_cell_codes_warn_before_training():
    assert "set network.scale_images to false" in warned(config_of(value=10))
    assert not warned(config_of({"network.scale_images": False}, value=10))
    assert not warned(config_of(value=200))


@pytest.mark.parametrize(
    ("kwargs", "key"),
    [
        ({"value": 10, "late": True}, "network.scale_images"),
        ({"value": 1e-4, "dtype": "float32"}, "agent.normalize_observations"),
    ],
)
def test_small_observations_warn_during_training(kwargs, key, capsys):
    jaxrl.train(config_of(**kwargs), progress=False)
    text = " ".join(capsys.readouterr().err.split())
    assert key in text.partition("far below unit scale")[2]


@pytest.mark.parametrize(
    ("shape", "setting", "reading", "doubtful"),
    [
        ((12, 40, 60), "auto", "hwc (12 x 40 pixels, 60 channels)", True),
        ((12, 40, 60), "chw", "chw (40 x 60 pixels, 12 channels)", False),
        ((17, 8, 8), "auto", "hwc (17 x 8 pixels, 8 channels)", True),
        ((4, 40, 40, 3), "auto", "stacked_hwc (40 x 40 pixels, 12 channels)", False),
        ((4, 3, 40, 40), "auto", "chw (40 x 40 pixels, 12 channels)", False),
        ((3, 9, 9), "hwc", "hwc (3 x 9 pixels, 9 channels)", False),
        ((5, 5, 20), "auto", "hwc (5 x 5 pixels, 20 channels)", False),
    ],
)
def test_the_layout_is_shown_and_used(shape, setting, reading, doubtful):
    config = config_of({"network": {"torso": "cnn", "image_layout": setting}}, shape=shape)
    plan = make_plan(Builder().batches(members(config)))
    assert f"The observation is read as {reading} and divided by 255." in explain(plan)
    assert any("network.image_layout" in text for text in plan["warnings"]) == doubtful
    (group,) = plan["groups"]
    height, _, channels = group["images"][0]["size"]
    side = 8 if height >= 36 else 3
    assert group["layers"]["shared/torso/conv_0_0/kernel"][0] == side * side * channels


def test_a_centred_box_far_from_unit_scale_warns():
    assert "agent.initial_log_std to about 6.9" in warned(config_of(reach=1000.0))
    assert not warned(config_of(reach=3.0))


def test_too_many_python_envs_are_refused_before_any_is_built():
    with pytest.raises(ConfigError, match=r"^collect.num_envs: .*1,000,000"):
        make_groups(members(config_of({"collect.num_envs": 10**7})), EnvCache())


def test_the_memory_of_one_python_env_is_measured():
    env = make(Constant, kwargs={"shape": [100_000]})
    # Its image, two bounds and their two flags, what it shows, and the pool's copy.
    assert 700_000 < env.instance_bytes() < 800_000
