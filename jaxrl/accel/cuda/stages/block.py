"""A block's loop as one kernel, which runs a given number of iterations and watches for no stop.

The stops are found afterwards, from its records. If a member has run past one, the block is run
again from its start, up to the stop. That gives the same iterations, and a member stops only once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.stages.replay import BlockResult, KernelReplay
from jaxrl.core.control import for_any_member
from jaxrl.core.rows import merge_axes
from jaxrl.core.types import Outputs, Rollout, Weights
from jaxrl.engine import stopping
from jaxrl.engine.collector import Info, Played
from jaxrl.engine.jax_collector import RunnerState, step_env
from jaxrl.engine.loop import BlockPlan, BlockState, Record
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import EnvStates, State, StopConditions
from jaxrl.envs.protocol import JaxEnv
from jaxrl.learn.replay.regime import ReplayRegime


class _StepRecord(NamedTuple):
    """What one step of one env leaves."""

    step: Rollout
    info: Info
    episode_return: Array  # 0 unless the episode ended
    episode_length: Array
    observation_size: Array


def play_and_learn(
    gpu: kernels.TargetGPU,
    setup: TrainingSetup,
    limits: StopConditions,
    start: BlockState,
    planned: BlockPlan,
) -> tuple[BlockState, Record]:
    """`loop.play_and_learn` as one kernel."""
    run, count = launcher(gpu, setup, start, planned), planned.inputs.active.sum()
    found = run(count)
    rollouts, _, played = by_iteration(setup, planned, found.records)
    records = Record(played, found.sums)
    end = _stop(setup, limits, start, count, rollouts, records)

    def again(_: Any) -> Any:
        shorter = run(end.iterations)
        return False, shorter.learner, shorter.envs

    overran = for_any_member(end.iterations < count)
    with jax.named_scope("again"):  # by which the bench knows that it rarely runs
        _, learner, envs = lax.while_loop(
            lambda x: x[0], again, (overran, found.learner, found.envs)
        )
    kept = jnp.arange(len(rollouts.valid)) < end.iterations
    steps = found.records.step._replace(valid=merge_axes(rollouts.valid & kept[:, None, None]))
    memory = _kernel(gpu, setup).remember(start.memory, steps, jnp.where(kept, found.lost, 0))
    return end._replace(learner=learner, memory=memory, envs=envs), records


def _kernel(gpu: kernels.TargetGPU, setup: TrainingSetup) -> KernelReplay:
    assert isinstance(setup.regime, ReplayRegime)
    return KernelReplay(setup.regime, gpu)


def launcher(
    gpu: kernels.TargetGPU, setup: TrainingSetup, start: BlockState | State, planned: BlockPlan
) -> Callable[[Array], BlockResult]:
    """Return the function that runs the first so many planned iterations in the kernel."""
    kernel, values, valid = _kernel(gpu, setup), planned.inputs.values, _valid(setup, planned)
    settings = {
        name: jnp.broadcast_to(x[:, None, None], valid.shape)
        for name, x in setup.named(values.T).items()
    }
    draws = merge_axes((planned.draws, valid, settings))
    step = functools.partial(_step, setup, start.learner.weights)

    @jax.jit  # so that it is translated once
    def run(count: Array) -> BlockResult:
        before = setup.collector.rollout_shapes, start.learner, start.memory, start.envs
        due = planned.due
        return kernel.run(
            setup.named, lambda env: env.obs, step, *before, values, draws, due, count
        )

    return run


def by_iteration(
    setup: TrainingSetup, planned: BlockPlan, records: _StepRecord
) -> tuple[Rollout, Info, Played]:
    """The kernel's `records` `[K * T, N, ...]` as those of each iteration, `[K, ...]`."""
    valid = _valid(setup, planned)
    records = jax.tree.map(lambda x: x.reshape(*valid.shape, *x.shape[2:]), records)
    records = records._replace(step=records.step._replace(valid=valid))
    return records.step, records.info, jax.vmap(_played)(records)


def _valid(setup: TrainingSetup, planned: BlockPlan) -> Array:
    """Which steps `[K, T, N]` are to be taken."""
    return jnp.arange(setup.collector.steps)[:, None] < planned.inputs.quota[:, None]


def _step(
    setup: TrainingSetup, weights: Weights, env: EnvStates, outputs: Outputs, draw: Any
) -> tuple[EnvStates, _StepRecord]:
    """`step_env` and `Collector.follow`, for one step of one env."""
    collector = setup.collector
    assert isinstance(collector.env, JaxEnv)
    random, valid, settings = draw
    runner = RunnerState(env.obs, env.state, env.first, jnp.int32(valid))
    runner, (step, info) = step_env(
        collector.env, collector.actor, False, runner, outputs, random, settings
    )
    sums = jnp.stack([env.episode_return, env.episode_length])
    sums += jnp.where(valid, jnp.stack([step.reward, 1.0]), 0.0)
    ended = valid & step.done
    after = EnvStates(*runner[:3], env.carry, *jnp.where(ended, 0.0, sums))
    size = collector.observation_size(weights, runner.obs, ())
    total, length = jnp.where(ended, sums, 0.0)
    return after, _StepRecord(step._replace(carry=env.carry), info, total, length, size)


def _played(records: _StepRecord) -> Played:
    """Sum up the records `[T, N, ...]` of one iteration."""
    step, info, returns, lengths, size = records
    ended = step.valid & step.done
    totals = returns.sum(0), lengths.sum(0), size[-1]
    return Played(step.reward, step.valid, ended, step.action, info, *totals)


def _stop(
    setup: TrainingSetup,
    limits: StopConditions,
    start: BlockState,
    count: Array,
    rollouts: Rollout,
    records: Record,
) -> BlockState:
    """`start` with the iterations that count, of the `count` that ran, and with any fault."""
    number, collector = jnp.arange(len(rollouts.valid)), setup.collector
    finite = jnp.isfinite(records.sums.terms).all(1)
    faults = stopping.fault_of(jax.vmap(collector.fault)(rollouts), finite)
    returns = jax.vmap(collector.returns)(records.played)

    def goes_on(done: Array) -> Array:
        return start.watch.after(jnp.where(number[:, None] < done, returns, 0)).goes_on(limits)

    may_begin = (number < count) & jax.vmap(goes_on)(number)
    done = jnp.where(may_begin & (faults == 0), len(number), number).min()
    fault = start.fault + jnp.where((number == done) & may_begin, faults, 0).sum()
    return start._replace(iterations=done, fault=fault)
