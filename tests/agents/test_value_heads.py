"""Distributions of the return: hand-worked targets and losses, and true values after training."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.agents import value_heads
from jaxrl.agents.value_heads import CategoricalHead, QuantileHead
from jaxrl.config.loading import load_config
from jaxrl.config.sweeps import members, resolved_data
from jaxrl.core.spaces import Discrete
from jaxrl.plan.batches import Builder
from tests.agents.test_learning import DECAY
from tests.probes import agent_for, config_for

CHOICE = Discrete((2,), (0,))


@pytest.mark.parametrize(
    ("reward", "discount", "masses", "outside"),
    [
        (0.5, 0.5, [0.4375, 0.5, 0.0625], False),  # the atoms move to 0.5, 1.5 and 2.5
        (2, 0, [0, 1, 0], False),  # exactly onto an atom
        (3, 1, [0, 0.25, 0.75], False),
        (-9, 1, [1, 0, 0], True),
    ],
)
def test_the_projection(reward, discount, masses, outside):
    head, logits = CategoricalHead(3, low=0, high=4), jnp.log(jnp.array([0.5, 0.25, 0.25]))
    found = head.targets(logits, jnp.float32(reward), jnp.float32(discount))
    np.testing.assert_allclose(found["masses"], masses, atol=1e-6)
    assert found["target"] == pytest.approx(reward + discount * 1.5)
    assert found["outside"] == outside


def test_the_quantile_loss():
    head = QuantileHead(2)
    sample = SimpleNamespace(**head.targets(jnp.array([0.0, 6]), jnp.float32(1), jnp.float32(0.5)))
    # The targets 1 and 4 lie 0.5 and 3.5 above the first quantile, and -1 and 2 from the second.
    first, second = 0.25 * (0.125 + 3) / 2, (0.25 * 0.5 + 0.75 * 1.5) / 2
    loss, terms = head.loss(jnp.array([0.5, 2]), sample)
    assert (loss, terms["q_value"], terms["td_error"]) == (first + second, 1.25, 1.25)


def test_the_forms_for_a_cpu_and_an_accelerator_agree():
    a, b = np.random.default_rng(0).uniform(0, 6, (2, 3, 4, 7)).astype(np.float32)
    b[0, 0, :3] = 0, 3, 6  # on an atom, and at each end
    np.testing.assert_allclose(
        value_heads._project_by_index(a, b), value_heads._project(a, b), 1e-5
    )
    ours, theirs = (
        np.append(*jax.value_and_grad(lambda x, loss=loss: loss(x, b).sum())(a))
        for loss in (value_heads._quantile_loss_in_turn, value_heads._quantile_loss)
    )
    assert ours == pytest.approx(theirs, abs=1e-5, rel=1e-5)


def test_a_categorical_distribution_has_no_default_range():
    categorical = {"agent.distribution": "categorical"}
    stored = resolved_data(config_for("dqn"))
    for config in config_for("sac", categorical), load_config(stored, categorical):
        with pytest.raises(jaxrl.ConfigError, match=r"agent\.value_range: set this key"):
            Builder().batches(members(config))
    chosen = config_for("dqn", categorical | {"agent.value_range": [-100, 100]})
    for config in chosen, load_config(resolved_data(chosen)):
        assert Builder().batches(members(config))[0].actor.agent.head.high == 100


def test_dueling_centres_each_atom_over_the_actions():
    keys = {"dueling": True, "distribution": "quantile", "num_atoms": 2}
    agent = agent_for("dqn", {"agent": keys})[0].actor.agent
    outputs = {"q": jnp.array([1.0, 0, 3, 8]), "value": jnp.array([10.0, 20])}
    assert agent.predictions(outputs).tolist() == [[9, 16], [11, 24]]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("dqn", {"distribution": "quantile", "double": True, "dueling": True, "n_step": 2}),
        (
            "td3",
            {"distribution": "categorical", "prioritized": True, "critic_learning_rate": DECAY},
        ),
    ],
)
def test_a_distribution_reaches_the_true_value_through_a_time_limit(name, keys, capsys):
    keys = keys | {"learning_rate": DECAY, "gamma": 0.9, "num_atoms": 9, "value_range": [0, 16]}
    changes = {
        "agent": keys,
        "env.kwargs.continuous": name != "dqn",
        "stop.iterations": 600,
        "sweep": {"env.params.reward": [1, 3]},
    }
    config = config_for(name, changes, max_steps_in_episode=5, speed=0, offset=1)
    last = jaxrl.train(config, progress=False).metrics.groupby("member").last()
    clips = keys["distribution"] == "categorical"
    assert last["q_value"].tolist() == pytest.approx([10, 16 if clips else 30], rel=0.04)
    assert ("outside agent.value_range" in capsys.readouterr().err) == clips
    assert not clips or last["outside_value_range"].tolist() == [0, 1]
