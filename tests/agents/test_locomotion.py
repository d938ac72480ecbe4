"""What locomotion recipes rely on: a squashed policy, a steered rate and a privileged critic."""

import math

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import jaxrl
from jaxrl.core.actions import env_action
from jaxrl.core.spaces import Box, EnvSpec
from jaxrl.learn.batch import Sample
from jaxrl.learn.steering import Steering
from jaxrl.results.policy import exported
from tests.probes import agent_for, config_for, new_learner, rollout_of, targets_of

SENSES = EnvSpec({"state": Box((2,)), "privileged": Box((5,))}, Box((1,)))


def test_a_squashed_action_passes_through_tanh_onto_the_bounds():
    space, bounds = Box((2,), rescaled=True, squashed=True), (np.zeros(2), np.full(2, 4.0))
    action = np.array([math.atanh(0.5), -30])
    assert env_action(space, action, bounds) == pytest.approx([3, 0])
    assert EnvSpec.from_json(EnvSpec(space, space).to_json()).action == space


def test_a_squashed_policy_starts_at_its_deviation_with_the_entropy_of_its_tanh():
    keys = {"squash": True, "state_dependent_std": True, "initial_log_std": -0.5}
    regime, settings = agent_for("ppo", {"agent": keys}, EnvSpec(Box((1,)), Box((1,))))
    drawn, weights = norm(0, math.exp(-0.5) + 1e-3), new_learner(regime).weights
    actions = np.float32(drawn.ppf((np.arange(500) + 0.5) / 500)).reshape(1, -1, 1)
    rollout = rollout_of(np.zeros((1, 500)))._replace(action=actions)
    sample = Sample(targets_of(regime, weights, rollout, settings))
    outputs, _ = regime.actor.unroll(weights, rollout.obs, rollout.first, rollout.carry[0])
    _, terms = regime.actor.agent.loss(outputs, sample, settings)
    entropy = drawn.entropy() + drawn.expect(lambda x: -2 * np.log(np.cosh(x)), lb=-9, ub=9)
    np.testing.assert_allclose(sample.log_prob, drawn.logpdf(actions[..., 0]), atol=1e-4)
    assert terms["entropy"].mean() == pytest.approx(entropy, abs=0.003)


@pytest.mark.parametrize(
    ("rate", "kl", "samples", "after"),
    [
        (3e-3, 0.021, 1, 2e-3),
        (3e-3, 0.019, 1, 3e-3),
        (3e-3, 0.004, 1, 4.5e-3),
        (3e-3, 0, 0, 3e-3),
        (9e-3, 0, 1, 1e-2),
        (1.2e-5, 1, 1, 1e-5),
        (0.1, 0, 1, 0.1),
    ],
)
def test_the_kl_steers_the_rate(rate, kl, samples, after):
    settings = {"learning_rate": rate / 2, "goal": 0.01}
    factor = Steering("goal", "kl").next_factor(jnp.float32(2), kl, samples, settings)
    assert factor * rate / 2 == pytest.approx(after)


def test_the_steered_rate_is_the_one_that_moves_the_weights():
    keys = {"adaptive_kl": 1e3, "epochs": 1, "num_minibatches": 1, "optimizer": "sgd"}
    regime, settings = agent_for("ppo", {"agent": keys | {"learning_rate": 1e-3}})
    start, rollout = new_learner(regime), rollout_of([[0, 1], [2, 3]], reward=[[1, 0], [0, 5]])
    learn = jax.jit(
        lambda learner: regime.learn(jax.random.key(0), learner, None, rollout, settings)
    )
    (slow, _, _), (fast, _, report) = learn(start), learn(start._replace(extra=jnp.float32(4)))
    steps = [np.linalg.norm(end.weights.flat - start.weights.flat) for end in (slow, fast)]
    assert steps == pytest.approx([0.5e-3, 2e-3], 1e-2)  # the gradient's norm is clipped to 0.5
    assert report.metrics["steered_learning_rate"].tolist() == pytest.approx([6e-3, 1])


@pytest.mark.parametrize(("name", "extra"), [("ppo", 0), ("sac", 1)])
def test_the_actor_and_the_critic_have_their_own_inputs_and_sizes(name, extra):
    network = {"actor_inputs": "state", "critic_inputs": "privileged", "critic_hidden": [7]}
    actor = agent_for(name, {"network": network}, SENSES)[0].actor
    first = {
        jax.tree_util.keystr(path[:1], simple=True).removesuffix("_2").removesuffix("_1"): x.shape
        for path, x in jax.tree.leaves_with_path(actor.shapes)
        if jax.tree_util.keystr(path[-2:], simple=True) == "hidden_0kernel"
    }
    assert first == {"actor": (2, 8), "critic": (5 + extra, 7)}


class Hidden(gymnasium.Env):
    """Pays for an action near the top of its bounds, and a bonus that only one entry shows."""

    observation_space = gymnasium.spaces.Dict(
        {name: gymnasium.spaces.Box(-1, 1, (1,)) for name in ("state", "privileged")}
    )
    action_space = gymnasium.spaces.Box(-4, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {"state": np.float32([1]), "privileged": np.float32([self.np_random.random()])}
        return self.obs, {}

    def step(self, action):
        return self.obs, self.obs["privileged"][0] - abs(action[0] - 3), True, False, {}


def test_a_locomotion_recipe_learns_and_its_policy_needs_only_the_actors_entries():
    changes = {
        "env.id": Hidden,
        "agent": {"squash": True, "state_dependent_std": True, "adaptive_kl": 0.02},
        "network": {"actor_inputs": ["state"], "dtype": "bfloat16"},
        "collect": {"num_envs": 16, "steps_per_env": 4},
        "stop.iterations": 60,
    }
    policy = jaxrl.train(config_for("ppo", changes), progress=False).policy()
    obs = {"state": np.ones((2, 1), np.float32)}
    action, carry = policy(obs)
    assert action == pytest.approx(np.full((2, 1), 3), abs=0.2)
    values = policy.value(obs | {"privileged": [[0], [1]]})
    assert values[1] - values[0] > 0.5  # the true difference is 1
    program = jax.export.deserialize(bytearray(exported(policy)))
    np.testing.assert_allclose(program.call(obs, carry)[0], action, atol=0.05)
    assert {x.dtype.name for x in jax.tree.leaves(policy.params)} == {"float32"}


@pytest.mark.parametrize(
    ("name", "network", "spec", "message"),
    [
        (
            "ppo",
            {"critic_inputs": ["privileged_state"]},
            SENSES,
            "critic_inputs: .*mean privileged",
        ),
        ("ppo", {"actor_inputs": ["state"]}, None, "actor_inputs: .* Dict observation"),
        ("ppo", {"critic_hidden": [3], "shared": True}, None, "shared: the actor and the critic"),
        ("dqn", {"critic_hidden": [3]}, None, "critic_hidden: dqn has no critic"),
    ],
)
def test_inputs_and_sizes_that_cannot_work_are_refused(name, network, spec, message):
    with pytest.raises(jaxrl.ConfigError, match=f"network.{message}"):
        agent_for(name, {"network": network}, spec)
