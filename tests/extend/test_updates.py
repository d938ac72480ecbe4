"""Several optimisers, any optimiser, and losses that are added to an agent's own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl.core.types import Minibatch
from tests.extend.agents import TwoCounters
from tests.probes import agent_for, config_for, new_learner, ppo_samples


def test_each_update_moves_its_own_networks_in_order_at_its_own_rate():
    changes = {
        "agent": {"epochs": 2, "num_minibatches": 2, "learning_rate": 1},
        "stop.iterations": 2,
        "log.every_iterations": 1,
        "sweep": {"agent.b_rate": [0.5, 2]},
        "runtime.devices": 1,
    }
    run = jaxrl.train(config_for(TwoCounters, changes), progress=False)
    # There are 8 steps. b moves on the 1st, 4th and 7th, just after a has become -1, -4 and -7.
    for member, rate in enumerate([0.5, 2]):
        params = run.policy(member).params
        assert (params["a"]["x"][0], params["b"]["x"][0]) == (-8, rate * (1 + 4 + 7))
    assert jax.tree.all(
        jax.tree.map(np.array_equal, *(run.policy(m).params["policy"] for m in (0, 1)))
    )
    log = run.metrics.query("member == 0")
    assert list(log["gradient_steps"]) == [4, 8]
    assert (list(log["a"]), list(log["a_grad_norm"])) == ([-1.5, -5.5], [1, 1])
    assert (list(log["a_seen_by_b"]), list(log["b_grad_norm"])) == ([-2.5, -7], [2.5, 7])


def stepped(changes, steps=1):
    """PPO's parameters before and after some gradient steps on 3 samples and one of padding."""
    regime, settings = agent_for("ppo", {"agent.max_grad_norm": None, **changes})
    obs, valid = np.float32([[[1], [2], [-1], [50]]]), np.array([[1, 1, 1, 0]], bool)
    batch = Minibatch(obs, valid, np.zeros((4, 0)), valid, *[np.int32(valid)] * 2)
    numbers = (np.float32([[x, -x, 2 * x, x]]) for x in (-0.3, 0.1, 1, 2))
    samples = regime.step.samples(ppo_samples(np.int32(valid)[..., None], *numbers), obs)
    step = jax.jit(lambda x: regime.step(x, batch, samples, jax.random.key(0), settings))
    learner = start = new_learner(regime)
    for _ in range(steps):
        learner, sums, _ = step(learner)
    logged = {name: total / count for name, (total, count) in regime.step.metrics(sums).items()}
    return *(regime.actor.params(x.weights.flat) for x in (start, learner)), logged


def assert_close(found, expected):
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=2e-6), found, expected)


@pytest.fixture(scope="module")
def plain():
    """The first parameters, and PPO's gradient there."""
    before, after, _ = stepped({"agent.optimizer": "sgd", "agent.learning_rate": 1})
    return before, jax.tree.map(jnp.subtract, before, after)


def decay_of_matrices(learning_rate):
    return optax.adamw(
        learning_rate, weight_decay=0.5, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)
    )


@pytest.mark.parametrize(
    ("given", "reference"),
    [
        (
            {"id": "optax:adamw", "kwargs": {"weight_decay": 0.5}},
            optax.adamw(0.01, weight_decay=0.5),
        ),
        ("lamb", optax.lamb(0.01)),  # scales each layer by its own norm
        (decay_of_matrices, decay_of_matrices(0.01)),
    ],
    ids=["adamw", "lamb", "masked"],
)
def test_an_optimiser_steps_as_it_does_on_flax_parameters(plain, given, reference):
    before, gradient = plain
    changes, _ = reference.update(gradient, reference.init(before), before)
    assert_close(stepped({"agent.optimizer": given})[1], optax.apply_updates(before, changes))


def test_an_extra_loss_adds_its_gradient_and_logs_its_mean_without_the_padding(plain):
    def extra(outputs, sample, settings):
        return 3 * outputs["value"][0], {"seen": sample.obs[0] * settings["gamma"]}

    changes = {"agent.optimizer": "sgd", "agent.learning_rate": 1, "agent.extra_loss": extra}
    before, after, logged = stepped(changes)
    bias = lambda params: params["critic"]["value"]["bias"]  # noqa: E731
    assert_close(bias(before) - bias(after), bias(plain[1]) + 3)
    assert_close(logged["seen"], 0.99 * (1 + 2 - 1) / 3)


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("losses", "pull", self.param("free", nn.initializers.ones, ()) * x[:, 0])
        return x


def test_a_loss_that_a_module_sows_is_trained_and_logged():
    changes = {"agent.optimizer": "sgd", "agent.learning_rate": 1}
    _, after, logged = stepped({**changes, "network": {"torso": Sowing, "shared": True}})
    (free,) = (x for path, x in jax.tree.leaves_with_path(after) if path[-1].key == "free")
    assert_close((logged["sown_loss"], free), (2 / 3, 1 - 2 / 3))
