import numpy as np
import pytest

import jaxrl
from tests.probes import config_for, flat_weights

PBT = {
    "every_iterations": 2,
    "space": {"agent.learning_rate": {"low": 1e-4, "high": 1e-1, "log": True}},
}


def test_the_weakest_copies_the_strongest_and_moves_its_settings():
    sweep = {"env.params.reward": [2, 4, 1, 3]}
    config = config_for("ppo", {"pbt": PBT, "sweep": sweep, "seed": 3, "stop.iterations": 3})
    trainer = jaxrl.Trainer(config)
    state, _ = trainer.step(trainer.init())
    assert len({row.tobytes() for row in np.asarray(state.learner.weights.flat)}) == 4
    state, before = trainer.step(state)
    np.testing.assert_array_equal(state.learner.weights.flat[2], state.learner.weights.flat[1])
    np.testing.assert_array_equal(state.learner.optimizer.nu[2], state.learner.optimizer.nu[1])
    state, after = trainer.step(state)
    moved = np.abs(np.log(after["learning_rate"] / before["learning_rate"][1]) / np.log(1000))
    np.testing.assert_allclose(moved, [0, 0, 0.1, 0], atol=1e-5)

    run = jaxrl.train(config)
    assert run.metrics.dropna(subset="parent")[
        ["member", "iteration", "parent"]
    ].to_numpy().tolist() == [[2, 2, 1]]
    assert run.summary[2]["searched"] == {
        "agent.learning_rate": pytest.approx(after["learning_rate"][2])
    }
    np.testing.assert_allclose(flat_weights(run, 2), state.learner.weights.flat[2], atol=1e-4)


def test_it_needs_a_population():
    with pytest.raises(jaxrl.ConfigError, match="2 or more members"):
        jaxrl.train(config_for("ppo", {"pbt": PBT}))
