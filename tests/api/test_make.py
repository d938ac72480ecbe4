"""`jaxrl.make`: one member as pure functions."""

import os
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as Spec

import jaxrl
from tests.probes import Numbered, config_for, flat_weights

KEY = jax.random.key(3)
RAMP = {"unit": "iterations", "linear": {1: 0.01, 3: 0.03}}
SMALL = {"agent.epochs": 1, "agent.num_minibatches": 1, "network.hidden": []}
CONFIG = config_for(
    "ppo",
    {**SMALL, "agent.learning_rate": RAMP, "stop": {"iterations": None, "env_steps": 29}},
    bonus=1,
)


@pytest.fixture(scope="module")
def program():
    return jaxrl.make(CONFIG)


@pytest.fixture(scope="module")
def trained(program):
    return program.train(KEY)


def weights(state):
    return state.training.learner.weights.flat


def test_it_trains_and_acts_as_train_does_with_that_seed(program, trained):
    run, (state, metrics) = jaxrl.train(CONFIG, {"seed": 3}), trained
    np.testing.assert_allclose(weights(state), flat_weights(run), atol=1e-7)
    for name in run.metrics.columns.drop(["member", "seconds", "eval_return"]):
        np.testing.assert_allclose(metrics[name], run.metrics[name], atol=1e-6, err_msg=name)
    assert metrics["stopped"].tolist() == [False, False, False, True]
    obs = np.float32(np.random.default_rng(0).normal(size=(32, 2)))
    for key in (None, KEY):
        action, carry = program.act(state, obs, key=key)
        assert action.tolist() == run.policy()(obs, key=key)[0].tolist() and 0 < action.mean() < 1
    assert jax.jit(program.act)(state, obs, carry, KEY)[0].tolist() == action.tolist()


def test_steps_add_up_to_the_run_and_stop_with_it(program, trained):
    state = program.init(jax.random.PRNGKey(3), program.settings)
    for _ in range(5):
        state, metrics = program.step(state, program.settings)
    np.testing.assert_allclose(weights(state), weights(trained[0]), atol=1e-7)
    assert (metrics["iteration"], metrics["env_steps"]) == (4, 29) and np.isnan(metrics["entropy"])
    other = jax.random.wrap_key_data(np.uint32([1, 3]))
    assert (weights(program.init(other)) != weights(program.init(KEY))).any()


def test_the_settings_are_the_configs_and_the_envs_own(program):
    settings = program.settings
    assert settings["agent.gamma"] == np.float32(0.99)
    assert (settings["env.params.bonus"], settings["env.params.reward"]) == (1, 1)
    np.testing.assert_allclose(settings["agent.learning_rate"], [0.01, 0.03])
    assert not {"agent.epochs", "env.params.terminate_at"} & set(settings)


def test_traced_settings_take_effect_under_vmap_inside_shard_map(program, trained):
    settings = {
        "agent.learning_rate": jnp.array([[0.01, 0.03], [0.4, 0], [0, 0], [0.01, 0.03]]),
        "agent.clip_range": jnp.array([0.2, 0.1, 0.3, 0.2]),
        "agent.epochs": jnp.array([1, 3, 1, 1]),
        "env.params.reward": jnp.array([1, 1, 1, 11]),
    }

    def member(settings):
        first = program.init(KEY, settings)
        last, metrics = jax.lax.scan(lambda s, _: program.step(s, settings), first, length=4)
        return weights(first), weights(last), metrics, program.act(last, jnp.ones(2))[0]

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("devices",))
    both = jax.shard_map(
        jax.vmap(member), mesh=mesh, in_specs=Spec("devices"), out_specs=Spec("devices")
    )
    first, last, metrics, action = jax.device_get(jax.jit(both)(settings))
    np.testing.assert_allclose(last[0], weights(trained[0]), atol=1e-6)
    assert action[0] == program.act(trained[0], jnp.ones(2))[0]
    np.testing.assert_allclose(metrics["learning_rate"][1], [0.4, 0.4, 0.2, 0], atol=1e-7)
    np.testing.assert_array_equal(last[2], first[2])
    np.testing.assert_allclose(metrics["clip_range"][:, -1], settings["agent.clip_range"])
    assert metrics["gradient_steps"][:, -1].tolist() == [4, 12, 4, 4]
    assert metrics["train_return"][3, 0] == metrics["train_return"][0, 0] + 30


def test_the_example_of_an_outer_loop_finds_a_rate_that_learns(capsys):
    tune = runpy.run_path(str(Path(__file__).parents[2] / "examples/outer_loop.py"))["tune"]
    changes = {"collect.num_envs": 16, "stop.env_steps": 640, "env.params.reward": 0}
    assert tune(jaxrl.make(CONFIG, changes), KEY, start=3e-3) > 0.03
    returns = [float(line.split()[4][:-1]) for line in capsys.readouterr().out.splitlines()]
    assert returns[0] < 2 and returns[-1] > 2.3  # chance gets 1.5, and the best policy 3


def test_a_cell_and_an_optimiser_of_ones_own_train_and_act_under_vmap():
    own = {"network": {"core": "flax.linen:SimpleCell", "core_size": 2}, "agent.optimizer": "sgd"}
    program = jaxrl.make(CONFIG, own)

    def member(rate):
        first = program.init(KEY)
        last, _ = program.step(first, {"agent.learning_rate": rate})
        return weights(last) - weights(first), program.act(last, jnp.ones(2))[1]

    moved, carry = jax.jit(jax.vmap(member))(jnp.array([0.1, 0.3]))
    np.testing.assert_allclose(moved[1], 3 * moved[0], atol=1e-6)  # as one step of SGD must
    assert moved.any() and carry.shape == (2, 3) and carry.all()


def test_making_and_running_change_no_setting(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.setattr(jax.config, "update", lambda *args: pytest.fail(f"changed {args}"))
    before = dict(os.environ)
    program = jaxrl.make("ppo_cartpole", {"runtime.compile_cache": False})
    shapes = jax.eval_shape(program.train, KEY, {"env.params.gravity": 5.0})[1]
    assert shapes["train_return"].shape == (program.config.iterations_of(program.config.stop),)
    assert program.settings["env.params.gravity"] == np.float32(9.8) and os.environ == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.id": Numbered, "env.params": {}}, "env.id: .* Python env. Use jaxrl.Trainer"),
        ({"num_seeds": 2}, "num_seeds: .*vmap .*Set num_seeds to 1"),
        ({"sweep.agent.gamma": [0, 1]}, "sweep: .*one member"),
        ({"runtime.env_shards": 2}, "env_shards: .*one device"),
        ({"stop.seconds": 5}, "stop.seconds: .*no clock"),
    ],
)
def test_what_is_not_one_pure_member_is_refused(changes, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.make(CONFIG, changes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gamma": 0.9}, r"no setting 'gamma'. Did you mean agent.gamma\?"),
        ({"env.params.bonsu": 1}, r"Did you mean env.params.bonus\?"),
        ({"collect": {"num_envs": 3}}, "collect.num_envs is fixed .*overrides"),
        ({"agent.gamma": jnp.float32(1.5)}, "agent.gamma: expected a number from 0 to 1"),
        ({"agent.gamma": None}, "agent.gamma: expected a number, got null"),
        ({"agent.gamma": np.ones(3)}, r"one number; got the shape \(3,\).*vmap"),
        ({"agent.learning_rate": [1, 2, 3]}, "or the 2 values of its schedule"),
        ({"agent.gamma": RAMP}, "a schedule is part of the program"),
        ([0.9], "expected a dict"),
    ],
)
def test_a_wrong_setting_is_refused(program, settings, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        program.init(KEY, settings)


def test_a_wrong_key_or_state_is_refused(program, trained):
    with pytest.raises(jaxrl.ConfigError, match=r"like jax.random.key\(0\), got int"):
        program.train(0)
    with pytest.raises(jaxrl.ConfigError, match=r"got \(2,\) of them. For several, use jax.vmap"):
        program.init(jax.random.split(KEY))
    with pytest.raises(jaxrl.ConfigError, match=r"got tuple.*the pair"):
        program.step(trained)


def test_whole_episodes_need_their_time_limit_and_a_known_length():
    changes = {"collect": {"episodes_per_env": 1}, "env.params.max_steps_in_episode": 2}
    program = jaxrl.make(CONFIG, changes)
    with pytest.raises(jaxrl.ConfigError, match=r"Set stop.iterations, or call program.step"):
        program.train(KEY)
    with pytest.raises(jaxrl.ConfigError, match="max_steps_in_episode is fixed"):
        program.init(KEY, {"env.params.max_steps_in_episode": 9})
