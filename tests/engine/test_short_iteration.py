"""A budget that ends within an iteration: how far the weights move, and what the log shows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.probes import agent_for, config_for, flat_weights, new_learner, rollout_of

pytestmark = pytest.mark.usefixtures("kept_programs")


@pytest.mark.parametrize(
    ("name", "keys", "share"),
    [
        ("ppo", {"adaptive_kl": 0.01, "num_minibatches": 2}, 0.25),
        # Half of the minibatches are filled, so half of the change is kept.
        ("pqn", {"optimizer": "optax.contrib:madgrad", "minibatch_size": 4}, 0.5),
    ],
)
def test_a_short_rollout_keeps_its_share_of_every_change(name, keys, share):
    regime, settings = agent_for(name, {"agent": keys})
    steps = np.arange(8).reshape(4, 2)
    rollout, start = rollout_of(steps, reward=steps, valid=steps < 2), new_learner(regime)
    learn = jax.jit(lambda x: regime.learn(jax.random.key(0), start, None, rollout, settings, 0, x))
    (whole, _, counts), (part, _, same_counts) = learn(1.0), learn(0.25)
    assert (whole.weights.flat != start.weights.flat).any()
    assert same_counts[:2] == counts[:2]
    for before, full, kept in zip(*map(jax.tree.leaves, (start, whole, part)), strict=True):
        expected = before + share * (full - before) if full.dtype == jnp.float32 else full
        np.testing.assert_allclose(kept, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "changes",
    [
        {"env.params": {"speed": 0, "offset": 1}, "runtime.env_shards": 2},
        {"env": {"id": "tests.probes:Numbered", "kwargs": {"length": 1}}},
    ],
)
def test_a_run_moves_in_proportion_to_its_leftover_steps(changes):
    """Every sample is alike, so a short iteration differs from a full one only by its share."""
    keys = {"gamma": 0, "entropy_coef": 0, "clip_value": False, "num_minibatches": 1}
    budgets = {"stop.iterations": None, "sweep": {"stop.env_steps": [8, 10, 16]}}
    run = jaxrl.train(config_for("ppo", {"agent": keys, **budgets, **changes}), progress=False)
    assert [member["gradient_steps"] for member in run.summary] == [4, 8, 8]
    before, short, full = (flat_weights(run, member) for member in range(3))
    assert np.linalg.norm(full - before) > 0.01
    np.testing.assert_allclose(short - before, 0.25 * (full - before), atol=1e-5)

    # Three quarters of the first row stand beside 2 of 8 steps, whose losses count a quarter.
    first, second = run.metrics.query("member == 2").value_loss
    expected = (0.75 * 8 * first + 0.25 * 2 * second) / (0.75 * 8 + 0.25 * 2)
    assert run.metrics.query("member == 1").value_loss.iloc[-1] == pytest.approx(expected, 1e-4)
