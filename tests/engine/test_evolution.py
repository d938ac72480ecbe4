from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.config.sections import PBTConfig
from jaxrl.engine.evolution import selection
from jaxrl.engine.state import Evolution, State
from tests.probes import config_for, flat_weights

pytestmark = pytest.mark.usefixtures("kept_programs")

PBT = {
    "every_iterations": 2,
    "perturb": 0.005,
    "space": {"agent.learning_rate": {"low": 1e-4, "high": 1e-1, "log": True}},
}


def test_the_weakest_of_each_sweep_point_copies_its_strongest_and_moves_its_settings():
    changes = {"sweep.env.params.reward": [100, 0], "num_seeds": 2, "stop.iterations": 3}
    config = config_for("ppo", {"pbt": PBT, "seed": 3, **changes}, bonus=1)
    run = jaxrl.train(config)
    rows = run.metrics.query("iteration <= 2")
    episodes = rows.groupby("member").episodes.diff().fillna(rows.episodes)
    fitness = (rows.train_return * episodes).groupby(rows.member).sum().to_numpy().reshape(2, 2)
    weak, strong = fitness.argsort(1).T + np.array([0, 2])
    copies = run.metrics.dropna(subset="parent")[["member", "iteration", "parent"]]
    assert copies.to_numpy().tolist() == [[w, 2, s] for w, s in zip(weak, strong, strict=True)]

    trainer = jaxrl.Trainer(config)
    state, _ = trainer.step(trainer.init())
    state, before = trainer.step(state)
    for part in (state.learner.weights.flat, state.learner.optimizer["nu"]):
        np.testing.assert_array_equal(part[weak], part[strong])
        assert not np.array_equal(part[0], part[2])
    state, after = trainer.step(state)
    moved = np.log(after["learning_rate"][weak] / before["learning_rate"][strong]) / np.log(1000)
    np.testing.assert_allclose(abs(moved), 0.005, atol=1e-5)
    assert run.summary[2]["searched"] == {
        "agent.learning_rate": pytest.approx(after["learning_rate"][2])
    }
    np.testing.assert_allclose(flat_weights(run, 2), state.learner.weights.flat[2], atol=1e-4)


@pytest.mark.parametrize(
    ("iteration", "totals", "episodes", "parents"),
    [
        (2, [1, 2, 9, 8], [1, 1, 1, 1], [1, -1, -1, 2]),
        (1, [1, 2, 9, 8], [1, 1, 1, 1], [-1] * 4),  # all was played with the first weights
        (2, [5, 5, 0, 8], [1, 1, 0, 1], [-1] * 4),  # a tie, and a member without an episode
    ],
)
def test_no_member_is_replaced_without_evidence(iteration, totals, episodes, parents):
    setup = SimpleNamespace(pbt=PBTConfig(**PBT), num_seeds=2)
    scores = Evolution(jnp.zeros((4, 1)), jnp.float32([totals, episodes]).T, None)
    blank = State(*[None] * len(State._fields))
    state = blank._replace(iteration=jnp.full(4, iteration), evolution=scores)
    select = jax.jit(lambda x: selection(setup, x, jnp.arange(4), jnp.ones(4, bool)))
    assert select(state).evolution.parent.tolist() == parents


@pytest.mark.parametrize("start", [jaxrl.train, jaxrl.Trainer])
def test_each_sweep_point_needs_a_population(start):
    with pytest.raises(jaxrl.ConfigError, match=r"2 or more members.*Raise num_seeds"):
        start(config_for("ppo", {"pbt": PBT, "sweep.env.params.reward": [1, 2]}))
