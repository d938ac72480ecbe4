"""The replay kernels against XLA, over many iterations of a replay buffer that wraps."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxrl.accel.cuda import kernels
from jaxrl.agents.dqn import DQN
from jaxrl.config.loading import load_config
from jaxrl.core import counters
from jaxrl.engine import loop
from tests.accel.cuda.reference import CAPABILITIES, error, launches, most_spilled, plain
from tests.accel.cuda.test_stages import trial_of
from tests.probes import config_for


def random_case(seed):
    """A DQN whose clocks do not divide each other, and the device to lay its kernel out for.

    Odd seeds are too wide to stay on chip. Six seeds in a row have each kind of value head in both.
    """
    random = np.random.default_rng(seed)

    def between(low, high):
        return int(random.integers(low, high + 1))

    def coin():
        return bool(random.integers(2))

    cells, widths = (between(65, 150), (40, 130)) if seed % 2 else (between(1, 20), (3, 64))
    envs, steps = between(1, 20), between(1, 3)
    each = envs * steps
    agent = {
        "name": "dqn",
        **{name: coin() for name in ("double", "dueling")},
        "distribution": (None, "categorical", "quantile")[seed % 3],
        "value_range": [-100, 100],
        "n_step": between(1, 3),
        "batch_size": between(3, 150),
        "replay_capacity": between(6 * each, 9 * each),
        "replay_episodes": 1,  # so that large observations cost replay some of its steps
        "warmup_env_steps": between(0, 2 * each),
        "env_steps_per_update": between(2 * each, 9 * each) / 4,
        "target_every_env_steps": between(1, 3 * each),
        "target_tau": (1, 0.3)[coin()],
        "epsilon": {"unit": "fraction", "linear": {0: 1, 1: 0.5}},
        "learning_rate": 0.01,
        "adam_epsilon": 0.1,  # so that a step follows the gradient's size, not only its sign
    }
    agent |= {"num_atoms": between(2, 6)} if seed % 3 else {"loss": ("mse", "huber")[coin()]}
    env = {"cells": cells, "choices": [between(2, 4)], "masked": coin()}
    config = {
        "env": {"id": "tests.accel.cuda.envs:Cells", "kwargs": env, "log_info": ["cell"]},
        "agent": agent,
        "network": {
            "hidden": [between(*widths) for _ in range(between(1, 2))],
            "activation": ("tanh", "relu")[coin()],
            "layer_norm": between(0, 3) == 0,
        },
        "collect": {"num_envs": envs, "steps_per_env": steps},
        "stop": {"env_steps": 13 * each - between(0, each - 1)},
    }
    kib = list(CAPABILITIES)[seed // 2 % 3]
    return load_config(config), kernels.TargetGPU(shared_bytes=kib * 1024, members=1000)


def compare(config, gpu):
    """Train to the end of the budget on the kernel and on XLA. Returns the kernel's program."""
    trial = trial_of(config, ["update"], gpu)
    hparams = jax.tree.map(lambda x: x[0], trial.group.hparams())

    def traced(setup):
        def train(hparams):
            start = loop.init(setup, hparams, None)
            return start, loop.advance(setup, start, hparams, 100)

        setup = dataclasses.replace(setup, block_length=3)
        with jax.default_matmul_precision("highest"):
            return jax.jit(train).trace(hparams)

    programs = traced(trial.setup), traced(trial.setup_with(()))
    (start, found), (_, expected) = (plain(p.lower().compile()(hparams)) for p in programs)
    assert counters.to_int(found.counts.env_steps) == config.stop.env_steps

    def exact(state):
        return state.iteration, state.counts, state.learner.extra.clocks, state.window[:, 1]

    def played(state):
        ring = state.memory.ring
        steps = trial.setup.regime.replay(trial.setup.collector.rollout_shapes).steps
        slots = (ring.cursor - 1 - np.arange(ring.held[0])) % config.agent.replay_capacity
        return steps(jax.device_put(ring), slots), ring.cursor, ring.most_lost, state.envs

    def learned(state):
        weights = state.learner.weights.flat, state.learner.extra.target
        return [x - start.learner.weights.flat for x in weights], state.learner.optimizer

    jax.tree.map(np.testing.assert_array_equal, exact(found), exact(expected))
    assert error(played(found), played(expected)) < 1e-5
    assert 0 < error(learned(found), learned(expected)) < 2e-2
    np.testing.assert_allclose(found.window, expected.window, rtol=0.02, atol=0.02)
    return programs[0], found


@pytest.mark.parametrize("seed", [2, 1])
@pytest.mark.thorough
def test_training_agrees_with_xla_on_random_shapes_and_clocks(seed):
    config, gpu = random_case(seed)
    program, state = compare(config, gpu)
    assert seed % 2 == 0 or state.memory.ring.most_lost > 0
    assert [launch.name for launch in launches(program)] == [("replay", "wide_replay")[seed % 2]]
    assert most_spilled(program, gpu.shared_bytes // 1024) < 1024


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"agent.prioritized": True}, "prioritised replay"),
        ({"agent.normalize_observations": True}, "normalised observations"),
    ],
)
def test_what_the_kernel_cannot_take_is_declined_with_the_reason(changes, reason):
    with pytest.raises(kernels.Unsupported, match=reason):
        _ = trial_of(config_for("dqn", changes), ["update"], kernels.TargetGPU()).traced


@pytest.mark.parametrize(
    ("shift", "reason"),
    [
        (lambda batch, key: batch.reward.mean(), "reads the other samples of its batch"),
        (lambda batch, key: jax.random.normal(key), "reads random numbers"),
    ],
)
def test_a_target_that_needs_more_than_its_own_sample_is_declined(shift, reason):
    class Shifted(DQN):
        def targets(self, networks, target_networks, batch, key, settings):
            entries = super().targets(networks, target_networks, batch, key, settings)
            return entries | {"target": entries["target"] - shift(batch, key)}

    config = config_for("dqn", {"agent.name": Shifted})
    with pytest.raises(kernels.Unsupported, match=reason):
        _ = trial_of(config, ["update"], kernels.TargetGPU()).traced


def test_the_51_atoms_of_c51_fit():
    keys = {"distribution": "categorical", "num_atoms": 51, "value_range": [0, 100]}
    config = config_for("dqn", {"agent": keys})
    program = trial_of(config, ["update"], kernels.TargetGPU()).traced
    assert [launch.name for launch in launches(program)] == ["wide_replay"]
