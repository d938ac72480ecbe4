"""The kernels on the path that `train` takes. On a CPU they are emulated."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl
from tests.probes import config_for, flat_weights

SHARDS = min(2, jax.device_count())
ALL = {"rollout", "values", "update", "gradient"}
CASES = {
    "ppo": (
        "ppo",
        ALL,
        {
            "env.id": "Pendulum-v1",
            "num_seeds": 3,  # more members than devices
            "agent": {
                "normalize_observations": True,
                "normalize_rewards": True,
                "minibatch_size": 5,
            },
            "sweep": {"env.params.g": [9, 11]},
            "env.randomize": {"m": {"log_uniform": [0.5, 2]}, "l": {"choice": [0.5, 1, 2]}},
            "env.action_repeat": 2,
            "env.max_episode_steps": 2,
        },
    ),
    "scheduled": (
        "ppo",
        ALL,
        {
            "env.id": "CartPole-v1",
            "agent": {"epochs": {"unit": "iterations", "step": {0: 6, 1: 3}}, "num_minibatches": 2},
            "collect": {"episodes_per_env": 1},
            "env.max_episode_steps": 12,
            "stop": {"iterations": 2},
            "sweep": {"agent.target_kl": [1e-12, None]},
        },
    ),
    "shards": ("pqn", ALL, {"env.id": "Catch-bsuite", "runtime.env_shards": SHARDS}),
    "large": (
        "pqn",
        ALL,
        {"env.params": {"offset": 1e6, "reward": 1e5}, "network.layer_norm": False},
    ),
    "wide": ("ppo", ALL, {"network.hidden": [65]}),
    "dqn": (
        "dqn",
        {"rollout", "gradient"},
        {"env.id": "Acrobot-v1", "agent": {"dueling": True, "prioritized": True, "epsilon": 0.5}},
    ),
    "gru": (
        "ppo",
        {"rollout", "values", "core"},
        {"env.id": "CartPole-v1", "network.core": "gru", "runtime.env_shards": SHARDS},
    ),
    "lstm": ("dqn", {"rollout", "core"}, {"network.core": "lstm", "agent.sequence_length": 4}),
}


def config_of(case, mode):
    name, _, changes = CASES[case]
    # A large epsilon makes Adam's step follow the gradient's size, not only its sign.
    return config_for(
        name,
        {"stop": {"env_steps": 7}, "runtime.kernels": mode, "agent.adam_epsilon": 0.1, **changes}
        | ({"stop": {"env_steps": None, **changes["stop"]}} if "stop" in changes else {}),
    )


def fused_stages(run):
    paths = run._summary["groups"][0]["kernels"].items()
    return {stage for stage, path in paths if path["path"] == "kernel"}


@pytest.mark.filterwarnings("error::DeprecationWarning:jax")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.thorough
def test_training_gives_the_weights_counts_and_log_of_the_xla_path(case):
    fused, plain = (jaxrl.train(config_of(case, mode)) for mode in ("on", "off"))
    assert fused_stages(fused) == CASES[case][1]
    starts = np.asarray(jaxrl.Trainer(config_of(case, "off")).init().learner.weights.flat)
    for member, start in enumerate(starts):
        moved = flat_weights(plain, member) - start
        error = np.linalg.norm(flat_weights(fused, member) - start - moved)
        assert 0 < error < 0.02 * np.linalg.norm(moved)
    logs = [run.metrics.drop(columns="seconds") for run in (fused, plain)]
    pd.testing.assert_frame_equal(*logs, check_dtype=False, rtol=0.02, atol=2e-3)
    pd.testing.assert_frame_equal(*(log.filter(regex="steps|samples|epochs") for log in logs))
    if case == "scheduled":
        assert fused.metrics.epochs_run.tolist() == [1, 6, 1, 3]


def test_a_non_finite_iteration_is_left_out_whole_and_the_others_go_on():
    sweep = {"env.params.bad_obs_at": [-1, 6], "env.params.reward": [1, 1e30]}
    changes = {"runtime.kernels": "on", "env.max_episode_steps": 9, "sweep": sweep}
    trainer = jaxrl.Trainer(config_for("ppo", changes))
    assert trainer._batches[0].program.setup.regime.undoes_faults
    states = [trainer.init()]
    for _ in range(2):
        states.append(trainer.step(states[-1])[0])
    assert states[2].fault.tolist() == [0, 3, 1, 3]
    assert states[2].iteration.tolist() == [2, 0, 1, 0]
    assert states[2].learner.optimizer["count"].tolist() == [32, 0, 16, 0]
    for member, last_good in ((1, 0), (2, 1), (3, 0)):
        pair = ((state.learner, state.counts) for state in (states[2], states[last_good]))
        jax.tree.map(lambda a, b, m=member: np.testing.assert_array_equal(a[m], b[m]), *pair)


@pytest.mark.parametrize("mode", ["on", "off"])
def test_a_member_that_diverges_on_the_kernels_is_told_how_to_turn_them_off(capsys, mode):
    run = jaxrl.train(config_for("ppo", {"runtime.kernels": mode}, reward=1e30))
    assert run.summary[0]["stopped_by"] == "diverged"
    assert ("runtime.kernels=off" in capsys.readouterr().err) == (mode == "on")
