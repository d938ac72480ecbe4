import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core.types import Minibatch
from jaxrl.learn.updates import Objective
from tests.probes import agent_for, new_learner, ppo_samples, rollout_of, targets_of, with_params

KEY = jax.random.key(0)


def boundary_fixture(name, terminated, truncated):
    """V(obs) = obs. The episode ends on the second step, at an observation worth 10."""
    trace = "gae_lambda" if name == "ppo" else "q_lambda"
    agent, settings = agent_for(
        name, {"network.hidden": [], "agent.gamma": 0.5, f"agent.{trace}": 0.5}
    )
    weights = with_params(agent, lambda name, x: name.endswith("kernel")).weights
    flags = {"terminated": [0, terminated, 0], "truncated": [0, truncated, 0]}
    return (
        agent,
        weights,
        rollout_of([[2], [4], [8]], next_obs=[4, 10, 16], reward=[1, 1, 1], **flags),
        settings,
    )


@pytest.mark.parametrize(
    ("terminated", "truncated", "advantages"),
    [(False, True, [1.5, 2, 1]), (True, False, [0.25, -3, 1]), (True, True, [0.25, -3, 1])],
)
def test_advantages_and_q_targets_at_an_episodes_end(terminated, truncated, advantages):
    ppo, *inputs = boundary_fixture("ppo", terminated, truncated)
    assert targets_of(ppo, *inputs)["advantage"].ravel().tolist() == advantages
    pqn, *inputs = boundary_fixture("pqn", terminated, truncated)
    assert (targets_of(pqn, *inputs)["target"].ravel() - np.array([2, 4, 8])).tolist() == advantages


def test_the_last_step_of_a_budget_bootstraps():
    agent, weights, rollout, settings = boundary_fixture("ppo", False, False)
    rollout = rollout._replace(
        valid=jnp.array([[True], [True], [False]]), reward=jnp.array([[1], [1], [np.nan]])
    )
    assert targets_of(agent, weights, rollout, settings)["advantage"][:2, 0].tolist() == [1.5, 2]


def test_padding_changes_no_gradient_and_an_empty_minibatch_nothing():
    agent, settings = agent_for("ppo")
    learner = new_learner(agent)

    @jax.jit
    def step(values, valid):
        x, index = jnp.float32(values)[None], jnp.zeros((1, len(values)), int)
        batch = Minibatch(
            x[..., None], index > 0, jnp.zeros((len(values), 0)), valid[None], index, index
        )
        samples = ppo_samples(index[..., None], 0 * x - 0.7, x, x, x)
        objective = Objective(batch, samples, batch.valid / 2, settings)
        gradient, *_ = agent.step.gradient(0, learner.weights, objective, KEY)
        return gradient, agent.step(learner, batch, samples, KEY, settings)[0]

    first_two = np.arange(4) < 2
    gradient = step(np.array([2, 4, 9, 9]), first_two)[0]
    np.testing.assert_array_equal(gradient, step(np.array([2, 4, -5, 1]), first_two)[0])
    np.testing.assert_allclose(gradient, step(np.array([2, 4]), first_two[:2])[0], atol=1e-6)
    jax.tree.map(
        np.testing.assert_array_equal, step(np.array([2, 4, 9, 9]), np.zeros(4, bool))[1], learner
    )


def test_a_lone_sample_in_the_last_minibatch_has_a_policy_gradient():
    changes = {
        "agent.minibatch_size": 64,
        "agent.shuffle": False,
        "agent.epochs": 1,
        "agent.entropy_coef": 0,
    }
    agent, settings = agent_for("ppo", changes)
    learn, learner = jax.jit(agent.learn), new_learner(agent)

    def actor_after(last_reward):
        rollout = rollout_of(np.ones((1, 65)), reward=[0] * 64 + [last_reward], terminated=[1] * 65)
        after, _, report = learn(KEY, learner, None, rollout, settings)
        assert (report.gradient_steps, report.samples_trained) == (2, 65)
        assert np.isfinite(after.weights.flat).all()
        return agent.actor.params(after.weights.flat)["actor"]["policy"]["bias"]

    assert actor_after(50)[0] > actor_after(-50)[0] + 0.005


def test_normalised_rewards_are_divided_by_the_spread_of_the_discounted_return():
    agent, settings = agent_for("ppo", {"agent.normalize_rewards": True, "agent.gamma": 0.5})
    rollout = rollout_of(np.zeros((3, 1)), reward=[4, 4, 4], terminated=[0, 1, 0])
    weights, so_far, reward = agent.scale_rewards(
        new_learner(agent).weights, jnp.array([8.0]), rollout, settings
    )
    np.testing.assert_allclose(reward, 4 / np.std([8, 8, 4]), rtol=1e-6)
    np.testing.assert_allclose(agent.actor.reward_unit(weights), np.std([8, 8, 4]), rtol=1e-6)
    assert so_far.tolist() == [4]


def test_the_ratio_and_the_value_are_clipped():
    regime, settings = agent_for("ppo", {"agent.clip_range": 0.5})
    ratio, advantage = jnp.array([2, 2, 0.25, 0.25]), jnp.array([1.0, -1, 1, -1])
    outputs = {"policy": jnp.zeros((4, 2)), "value": jnp.array([[3.0], [-3], [0.25], [0]])}
    samples = ppo_samples(
        jnp.zeros((4, 1), int), jnp.log(0.5 / ratio), jnp.zeros(4), advantage, jnp.full(4, 3.0)
    )
    _, terms = regime.step.updates[0].loss.on_outputs(outputs, samples, settings)
    np.testing.assert_allclose(terms["policy_loss"], [-1.5, 2, -0.25, 0.5], rtol=1e-6)
    assert (2 * terms["value_loss"]).tolist() == [2.5**2, 36, 2.75**2, 9]
    assert terms["clip_fraction"].tolist() == [1] * 4
