"""The short cuts that make Python envs fast change no result."""

import functools
import re

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.accel import cpu
from jaxrl.accel.cpu import inlining, transcribe
from jaxrl.config.sweeps import members
from jaxrl.engine.python.iteration import LoopState
from jaxrl.engine.status import StatusPoint
from jaxrl.plan.batches import Builder
from tests.compiler import AS_FOR_USERS, compile_as_for_users
from tests.probes import config_for, flat_weights

CARTPOLE, PENDULUM, MASKED = "gymnasium:CartPole-v1", "gymnasium:Pendulum-v1", "tests.probes:Masked"
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only for CPUs")


def config_of(name, env, changes):
    return config_for(name, {"env": {"id": env, "params": None, "max_episode_steps": 7}, **changes})


@on_a_cpu
@pytest.mark.parametrize(
    ("name", "env", "changes"),
    [
        ("ppo", PENDULUM, {"network.core": "lstm", "agent.normalize_observations": True}),
        ("pqn", CARTPOLE, {"network.activation": "gelu", "num_seeds": 2}),
        ("dqn", MASKED, {"agent": {"dueling": True, "double": True, "prioritized": True}}),
        ("dqn", CARTPOLE, {"network.core": "gru", "agent.sequence_length": 2, "num_seeds": 2}),
    ],
)
@pytest.mark.slow
def test_a_run_is_the_same_on_plain_xla(name, env, changes, monkeypatch):
    config, made = config_of(name, env, {**changes, "evaluate.episodes": 2}), []

    refused, supported = set(), inlining._is_supported
    monkeypatch.setattr(
        inlining, "_is_supported", lambda e: supported(e) or refused.add(e.primitive.name) or True
    )

    def whatever_it_costs(*args):
        made.append(transcribe(*args, budget=np.inf))
        return made[-1]

    monkeypatch.setattr(cpu, "transcribe", whatever_it_costs)
    monkeypatch.setattr(inlining, "_OPTIONS", inlining._OPTIONS | AS_FOR_USERS)
    fast = jaxrl.train(config, progress=False)
    assert refused == set()
    assert [each is not None for each in made] == [True, True]  # training and evaluation
    monkeypatch.setattr(cpu, "transcribe", functools.partial(transcribe, budget=0))
    monkeypatch.setattr(inlining, "MOST_WORK", 0)
    plain = jaxrl.train(config, progress=False)
    np.testing.assert_allclose(flat_weights(fast), flat_weights(plain), atol=1e-4)
    tables = (run.metrics.drop(columns="seconds") for run in (fast, plain))
    pd.testing.assert_frame_equal(*tables, rtol=1e-3, atol=1e-4)


def started(config):
    (batch,) = Builder().batches(members(config))
    program = batch.program
    hparams = program.population.place(batch.group.hparams())
    return program, hparams, program.init(hparams)


@pytest.mark.parametrize(("name", "env"), [("ppo", PENDULUM), ("dqn", CARTPOLE)])
def test_the_bits_do_not_depend_on_where_chunks_end(name, env):
    changes = {"network.core": "gru", "network.hidden": [20], "agent.sequence_length": 2}
    program, hparams, _ = started(config_of(name, env, changes))
    results = []
    for ends in ([4], [1, 2, 3, 4]):
        state = program.init(hparams)
        for end in ends:
            state, _ = program.step(state, hparams, StatusPoint(np.int32([end]), np.array([False])))
        results.append(jax.tree.leaves(jax.device_get(state)))
    assert state.iteration.tolist() == [4]
    for pair in zip(*results, strict=True):
        np.testing.assert_array_equal(*pair)


@on_a_cpu
@pytest.mark.parametrize("inlined", [True, False])
def test_one_step_of_one_env_does_not_copy_replay(inlined, monkeypatch):
    monkeypatch.setattr(inlining, "MOST_WORK", 1e9 * inlined)
    changes = {"collect": {"num_envs": 1, "steps_per_env": 1}, "agent.replay_capacity": 10**5}
    program, hparams, state = started(config_of("dqn", CARTPOLE, changes))
    packed, constants, _ = program._begin(state._replace(memory=None), hparams).out_info
    compile_as_for_users(monkeypatch)
    compiled = program._iterate(LoopState(packed, state.memory), constants, donate=True)
    assert compiled.memory_analysis().alias_size_in_bytes > 5e6
    assert compiled.memory_analysis().temp_size_in_bytes < 1e5
    entry = compiled.as_text().partition("\nENTRY")[2]
    assert (len(re.findall(r" (?:fusion|call|copy|while)\(", entry)) < 16) == inlined
