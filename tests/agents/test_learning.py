"""Every agent on tasks whose values are known."""

import numpy as np
import pytest

import jaxrl
from tests.probes import Masked, config_for

DECAY = {"unit": "fraction", "linear": {0: 0.05, 1: 0}}


def train(name, changes, **params):
    return jaxrl.train(
        config_for(name, {"agent.learning_rate": DECAY, **changes}, **params), progress=False
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ppo", {}),
        ("ppo", {"agent.normalize_observations": True, "agent.normalize_rewards": True}),
        (
            "dqn",
            {"agent.normalize_observations": True, "agent.reward_scale": 0.5, "agent.n_step": 2},
        ),
        ("pqn", {"network.core": "gru"}),
    ],
)
def test_values_bootstrap_through_a_time_limit_but_not_a_termination(name, changes):
    sweep = {"env.params.terminate_at": [1000, 1]}
    run = train(
        name,
        {"agent.gamma": 0.9, "stop.iterations": 600, "sweep": sweep, **changes},
        max_steps_in_episode=5,
        speed=0,
        offset=1,
    )
    assert run.policy(0).value([1, 0]) == pytest.approx(10, abs=0.3)
    assert [member["train_return"] for member in run.summary] == [5, 1]
    if not changes.get("agent.normalize_rewards"):  # whose spread is 0 here
        assert run.policy(1).value([1, 0]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("name", "continuous"), [("ppo", False), ("ppo", True), ("dqn", False), ("pqn", False)]
)
def test_a_bandit_is_learnt_from_rollouts_of_one_step(name, continuous):
    changes = {
        "collect": {"num_envs": 16, "steps_per_env": 1},
        "stop.iterations": 80,
        "env.kwargs.continuous": continuous,
        "evaluate.episodes": 2,
    }
    run = train(
        name,
        {**changes, "sweep": {"env.params.bonus": [1, -1]}},
        terminate_at=1,
        reward=0,
        offset=1,
    )
    assert [member["eval_return"] for member in run.summary] == pytest.approx(
        [1, int(continuous)], abs=0.05
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ppo", {"network.torso": "cnn"}),
        (
            "dqn",
            {
                "agent": {
                    "double": True,
                    "dueling": True,
                    "prioritized": True,
                    "loss": "huber",
                    "replay_capacity": 500,
                }
            },
        ),
    ],
)
def test_nested_observations_and_masked_multi_discrete_actions(name, changes):
    run = train(
        name,
        {
            "env.id": Masked,
            "collect.num_envs": 8,
            "stop.iterations": 60,
            "evaluate.episodes": 20,
            **changes,
        },
    )
    assert run.summary[0]["eval_return"] == 2
    obs = {"image": np.full((4, 4, 1), 255), "more": (2, [0, 1]), "action_mask": [1, 1, 0, 1, 1]}
    assert run.policy()(obs)[0].tolist() == [0, 1]
