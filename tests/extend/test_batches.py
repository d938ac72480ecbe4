"""What an agent of the epochs regime is given of a rollout."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxrl.learn.batch import Networks
from tests.probes import agent_for, new_learner, rollout_of


def test_a_batch_with_replaced_fields_works_with_those():
    regime, settings = agent_for("ppo")
    rollout, learner = rollout_of([[1], [2], [3]], reward=[1, 2, 4]), new_learner(regime)

    @jax.jit
    def results():
        _, batch, _ = regime.targets(jax.random.key(0), learner, rollout, settings)
        networks, ones = (
            Networks(regime.actor, learner.weights, rollout.carry[0]),
            1.0 * batch.valid,
        )
        returns = [
            dataclasses.replace(batch, discount=x).lambda_returns(8 * ones, 1.0)[:, 0]
            for x in (0 * batch.discount, 0.5 * ones)
        ]
        swapped = dataclasses.replace(batch, obs=batch.next_obs, next_obs=batch.obs)
        return returns, networks.values(batch)[1:], networks.values(swapped)[1:]

    returns, values, swapped = results()
    assert [x.tolist() for x in returns] == [[1, 2, 4], [4, 6, 8]]
    np.testing.assert_allclose(swapped, values[::-1], atol=1e-6)


def test_normalised_rewards_with_hardly_any_spread_keep_their_order_and_their_unit():
    regime, settings = agent_for("ppo", {"agent.normalize_rewards": True})
    rollout = rollout_of([[0, 0]], reward=[99.9, 100.1], terminated=[True, True])
    weights, _, scaled = regime.scale_rewards(
        new_learner(regime).weights, regime.init_memory(rollout), rollout, settings
    )
    assert scaled[0] * regime.actor.reward_unit(weights) == pytest.approx(np.array([99.9, 100.1]))
