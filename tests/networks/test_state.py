"""BatchNorm and dropout, in the user's modules and in jaxrl's."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.core.reductions import Shards
from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.learn.batch import CallScope, Networks, Observations
from jaxrl.learn.build import make_actor

SPEC = EnvSpec(Box((3,)), Discrete((2,), (0,)))


class Linen(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.8, name="norm")(x)
        return nn.Dropout(self.rate, deterministic=not train)(x)


class NNX(nnx.Module):
    def __init__(self, in_features, rngs, rate=0.0):
        self.norm = nnx.BatchNorm(in_features, momentum=0.8, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(x))


class DroppingCell(nn.Module):
    features: int

    def initialize_carry(self, key, input_shape):
        return jnp.zeros((*input_shape[:-1], self.features))

    @nn.compact
    def __call__(self, carry, x, train):
        return carry, nn.Dropout(0.5, deterministic=not train)(x)


BOTH = pytest.mark.parametrize("torso", [Linen, NNX])


def config(torso, changes=None):
    data = {
        "env": {"id": "CartPole-v1"},
        "agent": {"name": "pqn", "epochs": 2, "num_minibatches": 2},
        "network": {"torso": torso},
        "collect": {"num_envs": 4, "steps_per_env": 5},
        "stop": {"env_steps": 100},
    }
    return load_config(data, changes)


def statistics(params):
    return {name: params["shared"]["torso"]["norm"][name] for name in ("mean", "var")}


def called(actor, obs, valid, train=True, seed=0, **how):
    """The outputs of a call on `[1, B, 3]`, and the parameters after it."""
    scope = CallScope(jax.random.key(seed), valid, Shards(), trained=("network",) * train)
    carry = jnp.zeros((valid.size, actor.carry_size))
    networks = Networks(actor, actor.init(jax.random.key(0)), carry, None, scope)
    return networks(Observations._of(actor, obs, valid), **how)["q"], networks._params["network"]


@pytest.mark.parametrize(
    ("torso", "changes"),
    [
        (Linen, {"agent.optimizer": {"id": "adamw", "kwargs": {"weight_decay": 100}}}),
        (NNX, {"agent.minibatch_size": 8}),  # the last minibatch is padded
        (Linen, {"runtime.env_shards": 2, "network.core": "gru", "agent.sequence_length": 3}),
    ],
    ids=["weight decay", "nnx", "shards and windows"],
)
def test_running_statistics_equal_flaxs_own_on_the_same_batches(torso, changes):
    trainer = jaxrl.Trainer(config(torso, changes))
    state, own = trainer.init(), Linen()
    variables = own.init(jax.random.key(0), np.zeros((1, 4)), False)
    trace = trainer.inspect(state)
    for batch in (batch for epoch in range(2) for batch in trace.minibatches(epoch)):
        variables |= own.apply(variables, batch.obs[batch.valid], True, mutable="batch_stats")[1]
    found = statistics(trainer.policy(trainer.step(state)[0]).params)
    for name, expected in variables["batch_stats"]["norm"].items():
        np.testing.assert_allclose(found[name], expected, atol=1e-6)


@BOTH
def test_changing_the_padding_changes_no_statistic_and_no_output(torso):
    actor, valid = make_actor(config(torso), SPEC), np.arange(6)[None] < 4
    obs = np.random.default_rng(0).normal(size=(1, 6, 3)).astype(np.float32)
    (q, after), (other_q, other) = (
        called(actor, np.where(valid[..., None], obs, x), valid) for x in (0, 50)
    )
    np.testing.assert_allclose(q[valid], other_q[valid], atol=1e-6)
    np.testing.assert_allclose(statistics(other)["mean"], 0.2 * obs[valid].mean(0), atol=1e-6)
    np.testing.assert_allclose(statistics(other)["var"], statistics(after)["var"], atol=1e-6)


def test_samples_beside_a_batch_share_its_statistics_and_give_no_outputs():
    actor, valid = make_actor(config(Linen), SPEC), np.ones((1, 4), bool)
    obs = np.random.default_rng(0).normal(size=(1, 8, 3)).astype(np.float32)
    whole = called(actor, obs, np.ones((1, 8), bool))
    q, after = called(actor, obs[:, :4], valid, beside=(obs[:, 4:],))
    np.testing.assert_allclose(q, whole[0][:, :4], atol=1e-6)
    np.testing.assert_allclose(statistics(after)["var"], statistics(whole[1])["var"], atol=1e-6)


@pytest.mark.parametrize(
    "network",
    [
        {"torso": Linen, "kwargs": {"rate": 0.5}},
        {"torso": NNX, "kwargs": {"rate": 0.5}},
        {"torso": "residual", "kwargs": {"dropout": 0.5, "width": 4}},
        {"torso": "mlp", "core": DroppingCell},
    ],
    ids=["linen", "nnx", "residual", "cell"],
)
def test_dropout_draws_anew_in_training_and_is_off_elsewhere(network):
    actor, valid = make_actor(config("mlp", {"network": network}), SPEC), np.ones((1, 6), bool)
    obs = np.random.default_rng(0).normal(size=(1, 6, 3)).astype(np.float32)
    for train in (True, False):
        first, again, other = (called(actor, obs, valid, train, seed)[0] for seed in (0, 0, 1))
        assert np.array_equal(first, again) and np.array_equal(first, other) != train


def with_flag(name, in_training):
    """A module like `Linen`, whose flag has another name, and is off by default."""

    def call(self, x, **flag):
        return Linen(name="inner")(x, flag.get(name, not in_training) == in_training)

    flag = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=not in_training)
    call.__signature__ = inspect.Signature([flag])
    return type("Flagged", (nn.Module,), {"__call__": nn.compact(call)})


@pytest.mark.parametrize(
    ("name", "in_training"),
    [("training", True), ("is_training", True), ("deterministic", False)],
)
def test_the_flag_for_training_may_have_any_of_its_usual_names(name, in_training):
    actor = make_actor(config(with_flag(name, in_training)), SPEC)
    for train in (True, False):
        params = called(actor, np.ones((1, 6, 3)), np.ones((1, 6), bool), train)[1]
        mean = params["shared"]["torso"]["inner"]["norm"]["mean"]
        np.testing.assert_allclose(mean, 0.2 * train, atol=1e-6)


class Modeless(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm()(x)


@pytest.mark.parametrize("torso", [with_flag("testing", False), Modeless])
def test_a_batch_norm_that_cannot_be_told_to_train_is_refused(torso):
    with pytest.raises(jaxrl.ConfigError, match="take an argument train, and pass use_running"):
        make_actor(config(torso), SPEC)


@BOTH
def test_a_batch_norm_is_refused_batches_of_one_sample(torso):
    with pytest.raises(jaxrl.ConfigError, match="batches of one sample"):
        jaxrl.train(config(torso, {"agent.num_minibatches": 20}))


def test_a_frozen_batch_norm_takes_batches_of_one_sample():
    class Fixed(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.BatchNorm(use_running_average=True, name="norm")(x)

    actor, obs = make_actor(config(Fixed), SPEC), np.ones((1, 1, 3), np.float32)
    trained, acted = (called(actor, obs, np.ones((1, 1), bool), train)[0] for train in (1, 0))
    np.testing.assert_array_equal(trained, acted)


class Frozen(nnx.Module):
    """Two layers are frozen, each in its own way, and one learns."""

    def __init__(self, in_features, rngs):
        self.built = nnx.BatchNorm(in_features, use_running_average=True, epsilon=0, rngs=rngs)
        self.told = nnx.BatchNorm(in_features, epsilon=0, rngs=rngs)
        self.norm = nnx.BatchNorm(in_features, momentum=0.8, rngs=rngs)
        self.built.mean[...] += 1
        self.told.mean[...] += 2

    def __call__(self, x):
        return self.norm(self.told(self.built(x), use_running_average=True))


def test_frozen_statistics_of_nnx_are_constants_and_stay_out_of_the_weights():
    actor = make_actor(config(Frozen), SPEC)
    params = called(actor, np.full((1, 6, 3), 10.0), np.ones((1, 6), bool))[1]
    np.testing.assert_allclose(statistics(params)["mean"], 0.2 * (10 - 1 - 2), atol=1e-6)
    torso = params["shared"]["torso"]
    assert set(torso["built"]) == set(torso["told"]) == {"scale", "bias"}


RECIPE = {
    "env": {"id": "Pendulum-v1"},
    "agent": {"name": "sac", "warmup_env_steps": 8, "batch_size": 16, "target_tau": 0.5},
    "network": {"torso": "residual", "kwargs": {"norm": "batch", "width": 4, "blocks": 1}},
    "collect": {"num_envs": 2, "steps_per_env": 4},
    "stop": {"env_steps": 40},
}


def test_a_policys_action_does_not_depend_on_its_batch():
    trainer = jaxrl.Trainer(RECIPE, {"agent.learning_rate": 0.05})
    state = trainer.init()
    for _ in range(4):
        state, _ = trainer.step(state)
    policy, obs = trainer.policy(state), np.random.default_rng(0).normal(size=(5, 3))
    np.testing.assert_allclose(policy(obs)[0], [policy(x)[0] for x in obs], atol=1e-5)
    torsos = {name: policy.params[name]["shared"]["torso"] for name in ("actor", "critic_1")}
    assert [x["input"]["kernel"].shape[0] for x in torsos.values()] == [3, 3 + 1]  # and the action
    for torso in torsos.values():
        assert np.abs(torso["input_norm"]["mean"]).max() > 0.01


class Judge(nnx.Module):
    def __init__(self, in_features, action_size, rngs):
        self.layer = nnx.Linear(in_features + action_size, 5, rngs=rngs)

    def __call__(self, obs, action):
        return self.layer(obs if action is None else jnp.concatenate([obs, action], -1))


def test_a_torso_that_asks_for_the_action_gets_it_in_a_critic():
    loaded = load_config(RECIPE | {"network": {"torso": Judge}})
    shapes = make_actor(loaded, EnvSpec(Box((3,)), Box((2,)))).shapes
    assert shapes["actor"]["shared"]["torso"]["layer"]["kernel"].shape == (3, 5)
    assert shapes["critic_1"]["shared"]["torso"]["layer"]["kernel"].shape == (3 + 2, 5)
    assert shapes["critic_1"]["shared"]["q"]["kernel"].shape == (5, 1)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"block": 2}, r"kwargs.block: .*Did you mean blocks"), ({"norm": "group"}, "kwargs.norm: ")],
)
def test_the_residual_torso_refuses_what_it_does_not_know(kwargs, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        config("residual", {"network.kwargs": kwargs})
