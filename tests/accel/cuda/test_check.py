"""The check against kernels that are broken on purpose, and sound ones in hard circumstances."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.check.agreement import Call, Findings, compare
from jaxrl.config.loading import load_config
from tests.accel.cuda.reference import alter
from tests.accel.cuda.test_stages import trial_of
from tests.probes import config_for

CARTPOLE = {"env": {"id": "CartPole-v1", "params": None}}
CONFIGS = {
    "cartpole": lambda: load_config("ppo_cartpole", {"network.hidden": [16]}),
    "wide": lambda: config_for(
        "ppo", CARTPOLE | {"network.hidden": [72], "agent.num_minibatches": 1}
    ),
    "gru": lambda: config_for("ppo", CARTPOLE | {"network.core": "gru"}),
    "dqn": lambda: config_for("dqn", CARTPOLE),
    "chaos": lambda: load_config(
        "ppo_cartpole", {"env.id": "tests.accel.cuda.envs:Chaos", "network.hidden": [16]}
    ),
}
STORE = "if (real) b.envs[member * ENVS + env].write(state);"
WRITE_BACK = "  owned.store("
# The config, the stage, the change to the source, and what the check must say.
BROKEN = {
    "the envs' last state is never stored": (
        ("cartpole", "rollout", "rollout.cu", STORE, ""),
        "differ from XLA's: final",
    ),
    "steps 4 to 128 do not run": (
        ("cartpole", "rollout", "rollout.cu", "t < STEPS; t++", "t < 3; t++"),
        "it gives NaN|differ",
    ),
    "every fourth env gets NaN from the policy": (
        (
            *("cartpole", "rollout", "rollout.cu", "    if (real) {"),
            "if (env % 4 == 3) outputs[0] = outputs[1] = ~0u; if (real) {",
        ),
        "differ from XLA's: action",
    ),
    "a clock above 255 wraps, so that no time limit is reached": (
        (
            *("cartpole", "rollout", "rollout.cu", "state[i] = result[i];"),
            "state[i] = result[i] - 256 < 256 ? result[i] - 256 : result[i];",
        ),
        "differ from XLA's",
    ),
    "16 of 128 rows are left out of the gradient": (
        ("cartpole", "update", "gradient.cuh", "row = 0; row < ROWS;", "row = 16; row < ROWS;"),
        "differ from XLA's",
    ),
    "the weights are NaN in one case of four": (
        (
            *("cartpole", "update", "update.cu", WRITE_BACK),
            "static int call; call += threadIdx.x + blockIdx.x == 0;"
            "if (call == 2 && blockIdx.x == 1) EACH(slot, SLOTS) owned.at(0, slot) = NAN;"
            + WRITE_BACK,
        ),
        "it gives NaN or infinity in change of the weights",
    ),
    "the last epoch is skipped": (
        ("cartpole", "update", "update.cu", "b.epochs[member], EPOCHS)", "b.epochs[member], 3)"),
        "differ from XLA's",
    ),
    "a successor in the last warp is valued by its step's own observation": (
        (
            *("cartpole", "values", "values.cu", "if (successors) b.next_obs[row]"),
            "if (successors && first + 32 < end) b.next_obs[row]",
        ),
        "differ from XLA's: next value",
    ),
    "a wide gradient loses half of its biases' rows": (
        ("wide", "update", "wide_gradient.cuh", ", sum += shuffle_xor(sum, 16)", ""),
        "differ from XLA's",
    ),
    "a core's gradient flows across the start of an episode": (
        ("gru", "core", "core.cu", "to_word(flow * keep[own])", "to_word(flow)"),
        "differ from XLA's",
    ),
    "a recurrent policy forgets nothing when an episode starts": (
        ("gru", "rollout", "wide_rollout.cu", "1.f - flags[0]", "1.f"),
        "differ from XLA's",
    ),
    "DQN's targets come from the online network": (
        ("dqn", "update", "narrow_replay.cu", "? &s.target :", "? s.pass.towers :"),
        "differ from XLA's",
    ),
    "DQN acts on stale draws late in a block": (
        (
            *("dqn", "update", "narrow_replay.cu", "b.draws.read(first + env"),
            "b.draws.read((first % (ITERATIONS * STEPS * ENVS) > 80 ? 0 : first) + env",
        ),
        "differ from XLA's",
    ),
    "a chaotic env's last state is never stored": (
        ("chaos", "rollout", "rollout.cu", STORE, ""),
        "differ from XLA's: final",
    ),
}


@functools.cache
def prepared(config, stage):
    trial = trial_of(CONFIGS[config](), [stage], kernels.TargetGPU(members=2048))
    return trial, trial.reference.lower().compile()


def verdict(config, stage):
    trial, reference = prepared(config, stage)
    anew = dataclasses.replace(trial)
    return compare(anew.calls(anew.traced.lower().compile(), reference)).failure


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_kernel_is_caught(monkeypatch, fault):
    (config, stage, *change), cause = BROKEN[fault]
    if "static int" in change[2] and jax.default_backend() != "cpu":
        pytest.skip("only the emulator runs one thread at a time")
    prepared(config, stage)
    alter(monkeypatch, *change)
    assert re.search(cause, verdict(config, stage) or "it passed")


@pytest.mark.usefixtures("fused_multiply_adds")
@pytest.mark.parametrize(("config", "stage"), sorted({case[:2] for case, _ in BROKEN.values()}))
def test_the_same_kernels_pass_when_they_are_sound(config, stage):
    assert verdict(config, stage) is None


@pytest.mark.parametrize(("config", "stage"), [("cartpole", "rollout"), ("dqn", "update")])
def test_the_trials_reach_resets_terminations_and_time_limits(config, stage):
    trial, reference = prepared(config, stage)
    played = [call.found.played for call in trial.calls(trial.traced.lower().compile(), reference)]
    for flag in ("terminated", "truncated"):
        ended = np.concatenate([steps[flag] for steps in played])
        restarts = np.concatenate([steps["first"] for steps in played])
        assert (ended[..., :-1, :] & restarts[..., 1:, :]).any()


def learned(*cases):
    return Findings({"weights": np.float32(cases).reshape(len(cases), 1, -1)}, {}, {}, {})


@pytest.mark.parametrize(
    ("found", "expected", "shaken", "failure"),
    [
        ([1.01, 1, 1, 1.05], [1, 1, 1, 1], [], None),
        ([1, 1, 1.05, 1.05], [1, 1, 1, 1], [], "in 2 of 4 cases"),
        ([1, 1, 1, 1.5], [1, 1, 1, 1], [1, 1, 1, 1.2], r"weights at [3, 0, 0] is 1.5, not 1"),
        ([1, 1, 1, 1.5], [1, 1, 1, 1], [1, 1, 1, 1.6], None),
        ([1, 1, 1, np.nan], [1, 1, 1, 1], [1, 1, 1, np.inf], "it gives NaN or infinity in weights"),
        ([1, 1, 1, np.nan], [1, 1, 1, np.nan], [], "XLA itself gives NaN"),
    ],
)
def test_only_what_shaking_moves_is_excused(found, expected, shaken, failure):
    result = compare([Call(learned(*found), learned(*expected), [learned(*shaken or expected)])])
    assert result.failure is None if failure is None else failure in result.failure
