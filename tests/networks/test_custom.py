"""The user's own torsos and recurrent cells."""

import functools
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrl
from jaxrl.config.loading import load_config
from jaxrl.core.spaces import Box, Discrete, EnvSpec
from jaxrl.learn.actor import parameter_shapes
from jaxrl.learn.build import make_actor
from jaxrl.plan.acceleration import plug_in
from jaxrl.results.policy import exported
from tests.probes import config_for, numbered
from tests.run.helpers import stop_at

SPEC = EnvSpec(Box((3,)), Discrete((2,), (0,)))
RANDOM = np.random.default_rng(0)
X, FIRST = np.float32(RANDOM.normal(size=(5, 2, 3))), np.arange(10).reshape(5, 2) == 6
CELLS = '''
import flax.linen as nn
import jax.numpy as jnp


class Counter(nn.Module):
    """Counts steps from `start` beside a memory, in a carry of two shapes."""

    width: int
    start: float = 0.0

    def initialize_carry(self, key, input_shape):
        batch = input_shape[:-1]
        return {"count": jnp.full(batch, self.start), "h": jnp.ones((*batch, self.width))}

    @nn.compact
    def __call__(self, carry, x):
        h = nn.tanh(nn.Dense(self.width)(jnp.concatenate([x, carry["h"]], -1)))
        return {"count": carry["count"] + 1, "h": h}, h
'''


class Cell(nn.RNNCellBase):
    features: int
    fault: str = ""

    def initialize_carry(self, key, input_shape):
        shape = (self.features,) if self.fault == "unbatched" else (*input_shape[:-1], 4)
        return jnp.zeros(shape, int if self.fault == "whole" else float)

    @nn.compact
    def __call__(self, carry, x):
        h = nn.Dense(4)(x) + carry
        self.sow("losses", "each", x.sum(-1))
        self.sow("losses", "mean", x.mean())
        if self.fault == "dropout":
            h = nn.Dropout(0.1, deterministic=False)(h)
        if self.fault == "norm":
            h = nn.BatchNorm(use_running_average=False)(h)
        results = {"lone": h, "grows": ((h, h), h), "flat": (h, h.ravel())}
        return results.get(self.fault, (h, h))


class Tallying(nnx.Module):
    def __init__(self):
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return x


class Sower(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("losses", "size", jnp.square(x).mean())
        return x


class Penalty(nnx.Variable):
    pass


class Net(nnx.Module):
    def __init__(self, in_features, width=5, *, sow=("losses", "size"), rngs):
        self.layers = nnx.List([nnx.Linear(in_features, width, rngs=rngs)])
        self.gain, self.how = nnx.Variable(jnp.float32(2)), sow

    def __call__(self, x):
        self.sow(*self.how, jnp.square(x).mean())
        self.sow(nnx.Intermediate, "input", x)
        return self.gain * self.layers[0](x)


def actor_for(spec=SPEC, **network):
    network = {"hidden": [], "shared": True, **network}
    return make_actor(config_for("ppo", {"network": network}), spec)


def weights_of(actor, seed=0):
    return jax.jit(actor.init_params)(jax.random.key(seed, impl="rbg"))


def run(actor, params, **options):
    apply = functools.partial(actor.network.apply, **options)
    return jax.jit(apply)({"params": params}, X, FIRST, np.zeros((2, actor.carry_size), "f4"))


@pytest.mark.parametrize("name", ["GRUCell", "OptimizedLSTMCell", "MGUCell", "SimpleCell"])
def test_a_flax_cell_is_unrolled_as_flax_does_it_and_reset_at_an_episodes_start(name):
    ones = nn.initializers.ones
    actor = actor_for(core=f"flax.linen:{name}", core_kwargs={"carry_init": ones})
    params = jax.tree.map(lambda x: np.float32(RANDOM.normal(size=x.shape)), actor.shapes)
    rnn, tower = nn.RNN(getattr(nn, name)(4, carry_init=ones)), params["shared"]

    @jax.jit
    def values(x):
        hidden = rnn.apply({"params": tower["core"]}, x[None])[0]
        return hidden @ tower["value"]["kernel"] + tower["value"]["bias"]

    found = run(actor, params)[0]["value"]
    np.testing.assert_allclose(found[:, 1], values(X[:, 1]), atol=1e-5)
    np.testing.assert_allclose(found[3:, 0], values(np.roll(X[:, 0], 2, 0))[:2], atol=1e-5)


def test_an_nnx_cell_is_sized_and_unrolled():
    actor = actor_for(core="flax.nnx:SimpleCell")
    params = weights_of(actor)
    cell, h = params["shared"]["core"]["cell"], np.zeros((2, 4))
    for x, first, found in zip(X, FIRST, run(actor, params)[1], strict=True):
        driven = x @ cell["dense_i"]["kernel"] + cell["dense_i"]["bias"]
        h = np.tanh(driven + (h * ~first[:, None]) @ cell["dense_h"]["kernel"])
        np.testing.assert_allclose(found[:, :4], h, atol=1e-5)


def test_an_nnx_torso_gets_its_input_size_and_weights_by_the_key():
    actor = actor_for(torso=Net, kwargs={"width": 6})
    one, other = (weights_of(actor, seed)["shared"] for seed in (0, 1))
    layer = one["torso"]["layers"]["0"]
    assert layer["kernel"].shape == (3, 6) and list(one["torso"]) == ["layers"]
    assert (layer["kernel"] != other["torso"]["layers"]["0"]["kernel"]).all()
    expected = 2 * X @ layer["kernel"] @ one["value"]["kernel"]
    np.testing.assert_allclose(run(actor, {"shared": one})[0]["value"], expected, atol=1e-5)


def test_an_nnx_instance_keeps_its_weights():
    given = nnx.Linear(3, 2, kernel_init=nn.initializers.constant(7), rngs=nnx.Rngs(0))
    assert (weights_of(actor_for(torso=given))["shared"]["torso"]["kernel"] == 7).all()


def test_factories_and_instances_are_sized_as_they_ask():
    def by_entry(input_shape, rngs):
        return nnx.Sequential(lambda x: x["a"], nnx.Linear(input_shape["a"][0], 2, rngs=rngs))

    entries = EnvSpec({"a": Box((5,)), "b": Box((1,))}, SPEC.action)
    found = parameter_shapes(actor_for(entries, torso=by_entry).shapes)
    assert found["shared/torso/layers/1/kernel"] == [5, 2]
    found = actor_for(torso=functools.partial(nnx.Linear, out_features=9)).shapes
    assert found["shared"]["torso"]["kernel"].shape == (3, 9)
    assert actor_for(core=lambda n: nn.LSTMCell(n), shared=False).carry_size == 2 * (2 * 4 + 1)
    assert actor_for(core=nn.GRUCell(6), core_size=128).carry_size == 6 + 1


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        ({"torso": Sower}, [np.square(X).mean()]),
        ({"torso": Net}, [np.square(X).mean()]),
        ({"torso": Net, "kwargs": {"sow": (nnx.Intermediate, "losses")}}, [np.square(X).mean()]),
        ({"torso": Net, "kwargs": {"sow": (Penalty, "losses")}}, [np.square(X).mean()]),
        ({"core": Cell}, [X.sum(-1).ravel(), X.mean()]),
    ],
)
def test_sown_losses_reach_the_networks_collection(network, expected):
    actor = actor_for(**network)
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), actor.shapes)
    sown = jax.tree.leaves(run(actor, params, mutable="losses")[1]["losses"])
    for found, value in zip(sown, expected, strict=True):
        np.testing.assert_allclose(found, value, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        *(
            ({"core": Cell, "core_kwargs": {"fault": fault}}, f"network.core: Cell{message}")
            for fault, message in {
                "unbatched": r".initialize_carry returned float32\[4\]",
                "whole": r".initialize_carry returned int32",
                "lone": r" returned float32\[7,4\]. Return the pair",
                "grows": " was given the carry",
                "flat": " returned the output",
                "dropout": " draws random numbers",
                "norm": " keeps batch_stats",
            }.items()
        ),
        ({"core": nn.Dense}, "(?s)calling Dense as a recurrent cell.*initialize_carry"),
        ({"core": Cell, "core_kwargs": {"falt": 1}}, r"core_kwargs.falt: Cell .*fault\?"),
        ({"core": Cell, "core_kwargs": {"features": 1}}, "size with network.core_size"),
        ({"core": nn.GRUCell(6)}, "core_size: GRUCell has 6 units of its own, not 4"),
        ({"core": "gru", "core_kwargs": {"a": 1}}, "Name it in network.core"),
        ({"core": "math:pi"}, "expected a flax.linen.Module or a flax.nnx.Module, got float"),
        ({"torso": nnx.Linear}, "Linear needs out_features.*gives in_features"),
        ({"torso": Tallying}, "Tallying changes calls"),
    ],
)
def test_a_module_that_cannot_work_is_refused_by_name(network, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        actor_for(**network)


@pytest.mark.skipif(not plug_in(), reason="needs the kernels")
def test_the_core_kernel_declines_a_cell_and_says_why():
    with pytest.raises(jaxrl.ConfigError, match="core: the kernel takes gru and lstm, not a cell"):
        jaxrl.Trainer(config_for("dqn", {"network.core": nn.MGUCell, "runtime.kernels": "on"}))


def test_a_cell_from_a_file_trains_acts_and_exports(tmp_path):
    (tmp_path / "cells.py").write_text(CELLS)
    (tmp_path / "c.yaml").write_text("network: {core: cells.py:Counter, core_kwargs: {start: 5.0}}")
    base = config_for(changes={"agent.sequence_length": 2, "stop.iterations": 2}, bonus=1)._given
    config = load_config({"extends": str(tmp_path / "c.yaml"), **base})
    early = jaxrl.train(config, callbacks=[stop_at(1)]).policy()
    early = early.params["shared"]["core"]["cell"]["Dense_0"]["kernel"]
    jaxrl.train(config, out=tmp_path / "run")

    (imported,) = [n for n, m in sys.modules.items() if f"{tmp_path}/cells.py" in repr(m)]
    del sys.modules[imported]
    loaded = jaxrl.load(tmp_path / "run")
    assert imported not in sys.modules
    policy, obs = loaded.policy(), np.float32([[1, 0]])
    assert (policy.params["shared"]["core"]["cell"]["Dense_0"]["kernel"] != early).any()
    carry = policy(obs)[1]
    assert (carry[0, 0], policy(obs, carry)[1][0, 0]) == (6, 7)
    program = jax.export.deserialize(bytearray(exported(policy)))
    np.testing.assert_allclose(program.call(obs, np.zeros_like(carry))[1], carry, atol=1e-6)


def test_a_cell_and_an_nnx_torso_act_on_python_envs(tmp_path):
    (tmp_path / "counters.py").write_text(CELLS)
    changes = {
        "env.id": numbered([3]),
        "network": {"torso": Net, "core": f"{tmp_path}/counters.py:Counter"},
        "network.core_kwargs.start": 5.0,
        "collect": {"num_envs": 1, "steps_per_env": 5},
        "agent": {"sequence_length": 2, "epochs": 1, "num_minibatches": 1},
        "num_seeds": 2,
    }
    trainer = jaxrl.Trainer(config_for("pqn", changes))
    state = trainer.step(trainer.init())[0]
    assert np.asarray(state.envs.carry)[:, 0, 0].tolist() == [7, 7]  # two steps after the reset
    one, other = (trainer.policy(state, m).params["shared"]["torso"]["layers"] for m in (0, 1))
    assert np.abs(one["0"]["kernel"] - other["0"]["kernel"]).max() > 0.1
