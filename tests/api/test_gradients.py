"""Derivatives through `jaxrl.make`, against finite differences."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as Spec

import jaxrl
from jaxrl.core.differentiation import differentiable, with_safe_roots
from jaxrl.engine.varying import unchecked
from tests.probes import config_for

KEY = jax.random.key(0)


def compare(program, metric, point):
    """The gradient at `point` must match central differences in each of its settings."""

    def last(settings):
        return program.train(KEY, settings)[1][metric][-1]

    point = {key: jnp.float32(value) for key, value in point.items()}
    both = jax.jit(jax.value_and_grad(last))
    for key, found in both(point)[1].items():
        step = point[key] / 200
        ahead, behind = (both(point | {key: point[key] + side})[0] for side in (step, -step))
        assert abs(found) > 1e-4
        np.testing.assert_allclose(found, (ahead - behind) / (2 * step), rtol=0.02, err_msg=key)


def test_recurrent_ppo_is_differentiated_through_its_optimiser_and_its_env():
    changes = {
        "env.kwargs.continuous": True,
        "agent": {"epochs": 1, "num_minibatches": 2, "normalize_rewards": True},
        "agent.optimizer": {"id": "optax:adamw", "kwargs": {"weight_decay": 0.1}},
        "network": {"hidden": [], "core": "gru", "core_size": 2},
        "stop.iterations": 3,
    }
    point = {
        "agent.learning_rate": 0.02,
        "agent.gamma": 0.9,
        "agent.gae_lambda": 0.8,
        "env.params.bonus": 0.7,
        "env.params.speed": 0.6,
    }
    compare(jaxrl.make(config_for("ppo", changes)), "value_loss", point)


def test_an_agent_of_ones_own_is_differentiated_through_replay_and_a_gymnax_env():
    changes = {
        "agent": {"warmup_env_steps": 4, "batch_size": 8, "replay_capacity": 12, "target_tau": 0.3},
        "collect.steps_per_env": 4,
        "network": {"hidden": [4], "activation": "tanh"},
        "stop.env_steps": 16,
    }
    point = {
        "agent.learning_rate": 0.02,
        "agent.critic_learning_rate": 0.02,
        "agent.exploration_noise": 0.3,
        "env.params.g": 10,
    }
    compare(jaxrl.make(Path(__file__).parents[2] / "examples/ddpg.yaml", changes), "q_loss", point)


@pytest.mark.parametrize(
    ("optimizer", "expected"),  # Adam's first step is the gradient's sign, and RAdam's the gradient
    [
        (optax.adam(1), [-1, -1]),
        (optax.radam(1), [-3, -6]),
        (optax.apply_if_finite(optax.adam(1), 1), [-1, -1]),
    ],
    ids=["root of 0", "discarded root", "root in a branch"],
)
def test_an_optimiser_has_a_derivative_where_a_weight_has_no_gradient(optimizer, expected):
    def moved(x):
        gradient = jnp.array([0.0, 3.0]) * x
        return x * with_safe_roots(lambda: optimizer.update(gradient, optimizer.init(gradient)))[0]

    with differentiable():
        found = jax.jit(jax.value_and_grad(lambda x: moved(x).sum()))(1.0)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_a_varying_number_of_epochs_is_refused():
    program = jaxrl.make(config_for(changes={"agent.target_kl": 0.1, "network.hidden": []}))
    assert program.settings["agent.epochs"] == 4
    gradient = jax.grad(lambda x: program.train(KEY, {"agent.gamma": x})[1]["value_loss"][-1])
    with pytest.raises(jaxrl.ConfigError, match="needs a fixed number of epochs"):
        jax.eval_shape(gradient, 0.9)


def test_each_device_keeps_its_own_gradient_and_a_shared_setting_gets_their_sum():
    def triple(own, shared, count):  # a loop from a constant, which shard_map's check refuses
        return jax.lax.scan(lambda x, _: (x + shared * own**2, None), 0.0, length=3)[0], count + 1

    def on_device(own, shared):
        return jax.grad(lambda *x: unchecked(triple, *x, 1)[0], (0, 1))(own[0], shared)

    def gradients(own, shared):
        by_own, by_shared = on_device(own, shared)
        return by_own[None], by_shared

    mesh, specs = jax.sharding.Mesh(jax.devices()[:2], ("d",)), (Spec("d"), Spec())
    mapped = jax.shard_map(gradients, mesh=mesh, in_specs=specs, out_specs=specs)
    by_own, by_shared = jax.jit(mapped)(jnp.array([1.0, 2.0]), 10.0)
    assert (by_own.tolist(), by_shared) == ([60, 120], 15)
