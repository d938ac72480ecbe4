import dataclasses

import jax
import numpy as np
import pytest

from jaxrl.config.sweeps import members
from jaxrl.core import counters
from jaxrl.engine.jax_program import JaxProgram
from jaxrl.engine.status import StatusPoint
from jaxrl.engine.stopping import REASONS
from jaxrl.plan.acceleration import plug_in
from jaxrl.plan.batches import Builder
from tests.probes import config_for

# Each member ends in its own way, and in the middle of a block.
ENDINGS = {
    "iterations": {"stop.iterations": 37},
    "env_steps": {"stop.env_steps": 6 * 21 + 4},
    "episodes": {"stop.episodes": 58},
    "mean_return": {"stop.mean_return": 3},
    "diverged": {"env.params.bad_reward_at": 30, "env.params.max_steps_in_episode": 50},
}
CLOCKS = {"warmup_env_steps": 20, "env_steps_per_update": 2.5, "target_every_env_steps": 7}


def ends(changes, lengths, kernels="off", unroll=1):
    """For each block length, the members' last state and their status at each log point."""
    changes = {
        "collect": {"num_envs": 3, "steps_per_env": 2},
        "stop.iterations": 100,
        "runtime.kernels": kernels,
        "env.log_info": ["taken"],
        "agent": CLOCKS | changes | {"epsilon": {"unit": "env_steps", "linear": {0: 1, 200: 0.2}}},
    }
    configs = [
        config_for("dqn", changes | more, bonus=1, tags=1, bad_reward_at=-1, max_steps_in_episode=3)
        for more in ENDINGS.values()
    ]
    everyone = [members(config)[0]._replace(number=i) for i, config in enumerate(configs)]
    (batch,) = Builder().batches(everyone)
    population = batch.program.population
    hparams, everywhere = population.place(batch.group.hparams()), np.ones(population.padded, "i")
    points = [StatusPoint(until * everywhere, everywhere > 0) for until in (1, 12, 29, 100)]
    for length in lengths:
        setup, unrolled = batch.program.setup, unroll if length > 1 else 1
        collector = dataclasses.replace(setup.collector, unroll=unrolled)
        setup = dataclasses.replace(
            setup, collector=collector, block_length=length, on_accelerator=unrolled > 1
        )
        program = JaxProgram(lambda setup=setup: setup, population)
        state, status, _ = program.run_chunk(batch.program.init(hparams), hparams, points)
        # What a member that has diverged leaves in its envs and its replay is of no account.
        whole = jax.tree.map(lambda x: x[:4], (state.memory, state.envs))
        state = jax.tree.map(lambda x: x[:5], state._replace(memory=None, envs=None))
        yield jax.device_get((state, whole, jax.tree.map(lambda x: x[:5, :4], status)))


@pytest.mark.parametrize(
    "changes",
    [
        {"target_tau": 0.3, "adam_epsilon": 0.1},
        {"prioritized": True, "n_step": 2, "normalize_observations": True},
    ],
)
@pytest.mark.slow
def test_the_length_of_a_block_changes_no_result(changes):
    # What the kernel does not take runs in the form that XLA has on an accelerator.
    unroll = 4 if "prioritized" in changes else 1
    one_by_one, short, long = ends(changes, [1, 5, 16], unroll=unroll)
    jax.tree.map(np.testing.assert_array_equal, short, long)
    state, _, status = long
    for ours, theirs in zip(*map(jax.tree.leaves, (long, one_by_one)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4 * (ours.dtype.kind == "f"), atol=1e-5)

    assert [REASONS[code] for code in status.stop_code[:, -1]] == list(ENDINGS)
    # Three envs end an episode every third step: the 58th is in step 60, the 100th in step 102.
    assert state.iteration.tolist() == [37, 22, 30, 51, 14]
    steps = counters.to_int(state.counts.env_steps)
    assert steps.tolist() == [222, 130, 180, 306, 84]
    assert (counters.to_int(state.counts.gradient_steps) == (steps - 20) // 2.5).all()
    assert (counters.to_int(state.counts.target_updates) == (steps - 20) // 7).all()
    assert np.isfinite(state.learner.weights.flat).all()

    if "prioritized" not in changes and plug_in():  # the kernel runs past each stop, and goes back
        short, fused = ends(changes, [5, 16], "on")
        jax.tree.map(np.testing.assert_array_equal, short, fused)
        assert not np.array_equal(fused[0].learner.weights.flat, state.learner.weights.flat)
        for ours, theirs in zip(*map(jax.tree.leaves, (fused, long)), strict=True):
            rounding = 0.02 * (ours.dtype.kind == "f")
            np.testing.assert_allclose(ours, theirs, rtol=rounding, atol=rounding)
