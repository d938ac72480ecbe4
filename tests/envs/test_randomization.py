import jax
import numpy as np
import pytest
from scipy import stats

from jaxrl.config.loading import load_config
from jaxrl.errors import ConfigError
from tests.envs import jax_envs, python_envs
from tests.envs.driving import assert_keeps_its_types, make, play
from tests.probes import config_for


@pytest.mark.parametrize("wrappers", [[], ["gymnax.wrappers.purerl:GymnaxWrapper"]])
def test_a_value_lasts_for_one_episode(wrappers):
    randomize = {"pay": {"uniform": [5, 12]}}
    env = make(jax_envs.Walk, randomize=randomize, params={"bonus": 0}, wrappers=wrappers)
    assert_keeps_its_types(env)
    rewards = play(env, [0] * 12, {"bonus": 100.0})[2].reward.reshape(4, 3)
    pay = (rewards - 100) / [1, 2, 3]
    np.testing.assert_allclose(pay, pay[:, :1].repeat(3, 1), rtol=1e-5)
    assert len(set(pay[:, 0])) == 4 and pay.min() >= 5 and pay.max() <= 12


def test_each_env_draws_from_the_distributions_independently():
    randomize = {
        "gravity": {"uniform": [5, 12]},
        "force_mag": {"uniform": [5, 12]},
        "length": {"log_uniform": [0.1, 10]},
        "tau": {"choice": [0.25, 0.5]},
    }
    env, keys = make("CartPole-v1", randomize=randomize), jax.random.split(jax.random.key(0), 2000)
    drawn = jax.device_get(jax.jit(jax.vmap(lambda key: env.reset(key, {})[1][0][1]))(keys))
    assert stats.kstest(drawn["gravity"], stats.uniform(5, 7).cdf).pvalue > 0.01
    assert stats.kstest(drawn["length"], stats.loguniform(0.1, 10).cdf).pvalue > 0.01
    assert set(drawn["tau"]) == {0.25, 0.5} and drawn["tau"].mean() == pytest.approx(0.375, 0.03)
    assert abs(np.corrcoef(drawn["gravity"], drawn["force_mag"])[0, 1]) < 0.07


@pytest.mark.parametrize(
    ("randomize", "rewards"),
    [
        ({"bonus": {"uniform": [1, 3]}}, {2, 3, 4}),
        ({"bonus": {"log_uniform": [1, 3]}}, {2, 3, 4}),
        ({"negate": {"choice": [True, False]}}, {-1, 1}),
    ],
)
def test_whole_numbers_and_flags_keep_their_type(randomize, rewards):
    assert set(play(make(jax_envs.Walk, randomize=randomize), [1] * 60)[2].reward) == rewards


SOME = {"uniform": [1, 3]}


@pytest.mark.parametrize(
    ("env_id", "randomize", "message"),
    [
        ("CartPole-v1", {"gravty": SOME}, ".gravty: .*Did you mean gravity"),
        ("CartPole-v1", {"masscart": SOME}, ".masscart: .*never read"),
        ("CartPole-v1", {"max_steps_in_episode": SOME}, ".max_steps_in_episode: .*time limit"),
        ("Pendulum-v1", {"max_torque": SOME}, ".max_torque: the action space depends"),
        (jax_envs.Wide, {"width": SOME}, ".width: .*when it is compiled"),
        (jax_envs.Walk, {"label": SOME}, ".label: .*when it is compiled"),
        (jax_envs.Walk, {"bonus": {"uniform": [0.5, 2]}}, ".bonus: .*whole number"),
        (jax_envs.Walk, {"negate": SOME}, ".negate: .*true or false"),
        (jax_envs.Walk, True, ": true and functions are for Brax"),
        (python_envs.Walk, {"pay": SOME}, ": a Python env has no params"),
    ],
)
def test_what_cannot_be_drawn_is_refused(env_id, randomize, message):
    with pytest.raises(ConfigError, match=f"^env.randomize{message}"):
        make(env_id, randomize=randomize)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.randomize.reward": [1, 2]}, "env.randomize.reward: expected one distribution"),
        ({"env.randomize.reward.unifrm": [1, 2]}, "env.randomize.reward: .*Did you mean uniform"),
        ({"env.randomize.reward.uniform": [2, 1]}, "env.randomize.reward: .*low below high"),
        ({"env.randomize.reward.log_uniform": [0, 1]}, "env.randomize.reward: .*above 0"),
        ({"env.randomize.reward.choice": []}, "env.randomize.reward: expected a list"),
        ({"env.randomize": "gravity"}, "env.randomize: expected fields"),
        ({"env.randomize.reward": SOME, "env.params.reward": 1}, "env.params sets this too"),
        ({"env.randomize.reward": SOME, "sweep.env.params.reward": [1, 2]}, "draws this"),
    ],
)
def test_a_wrong_distribution_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        config_for("ppo", changes)


def test_an_upper_layer_replaces_how_a_field_is_set():
    drawn = config_for("ppo", {"env.randomize.reward": SOME}, reward=2, bonus=1)
    assert (drawn.env.params, drawn.env.randomize) == (
        {"bonus": 1},
        {"reward": {"uniform": (1, 3)}},
    )
    chosen = load_config(drawn, ["env.randomize.reward.choice=[4]"])
    assert chosen.env.randomize == {"reward": {"choice": (4,)}}
    for word in ("env.params.reward=5", "env.randomize.reward=null", "env.randomize=false"):
        assert load_config(drawn, [word]).env.randomize is None
