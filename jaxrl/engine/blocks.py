"""Running short iterations in blocks, for a regime whose clocks do not depend on the weights.

An iteration of an off-policy agent is a few env steps and a gradient step, and its bookkeeping can
cost more than they do. So a block of `K` iterations has three parts:

1. `plan` works out at once what the weights have no say in: the settings, the random draws, and
   when gradient steps and target updates fall due.
2. `loop` plays and learns. It watches only what can end the block early: a number that is not
   finite, and the stops on episodes and on the mean return.
3. `account` counts the iterations that ran, and sums their metrics.

Each iteration has the same inputs, and is added up in the same order, wherever a block begins.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.accel import fusing
from jaxrl.core import counters
from jaxrl.core.control import for_any_member, scan, select
from jaxrl.core.rows import RowFormat
from jaxrl.core.types import BlockRegime, Learner
from jaxrl.engine import iteration, metrics, stopping
from jaxrl.engine.collect import IterationInputs, RandomDraws, packing, play, random_draws
from jaxrl.engine.metrics import Played
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import Counts, EnvStates, Fault, HParams, State

_PACKED = 1024  # elements, up to which the parts of a record are written as one array


class BlockPlan(NamedTuple):
    """What each iteration of a block is to do, `[K, ...]`. The active ones come first."""

    inputs: IterationInputs
    draws: RandomDraws
    due: Any  # from the regime's `plan`


class BlockState(NamedTuple):
    """What one iteration of a block passes to the next."""

    learner: Learner  # its clocks, and the cursor of `memory`, stay as the block found them
    memory: Any
    envs: EnvStates
    iterations: Array  # completed in this block
    episodes_left: Array  # until the member stops
    fault: Array
    recent: Array | None  # as in `State`, if some member stops on its mean return


class Record(NamedTuple):
    """What an iteration leaves for `account`. That of one which did not complete is arbitrary."""

    played: Played
    sums: Any  # from the regime's `train`


def advance(setup: TrainingSetup, state: State, hparams: HParams, until: Array) -> State:
    """Run blocks until the member stops or has completed `until` iterations."""

    def more(state: State) -> Array:
        return for_any_member(iteration.is_active(setup, state, hparams, until))

    def block(state: State) -> State:
        return run_block(setup, state, hparams, plan(setup, state, hparams, until))

    with jax.named_scope("iterations"):  # by which profiles and the bench find this loop
        return lax.while_loop(more, block, state)


def run_block(setup: TrainingSetup, state: State, hparams: HParams, planned: BlockPlan) -> State:
    """Run the `planned` iterations, or as many of them as the member is active for."""
    start = BlockState(
        state.learner,
        state.memory,
        state.envs,
        jnp.int32(0),
        counters.remaining(state.counts.episodes, hparams.limits.episodes),
        state.fault,
        state.recent if setup.watch_return else None,
    )
    end, records = (setup.fused_block or loop)(setup, hparams, start, planned)
    return account(setup, state, planned, end, records)


def plan(setup: TrainingSetup, state: State, hparams: HParams, until: Array) -> BlockPlan:
    """Plan the next `K` iterations, as if no episode's end and no fault could stop the member."""
    each = setup.steps * setup.num_envs * setup.shards.count

    def ahead(count: Array) -> tuple[IterationInputs, RandomDraws]:
        counts = state.counts._replace(env_steps=counters.add(state.counts.env_steps, count * each))
        then = state._replace(iteration=state.iteration + count, counts=counts)
        active = iteration.is_active(setup, then, hparams, until)
        inputs = iteration.begin(setup, then, hparams, active)
        return inputs, random_draws(setup, state.envs, inputs)

    assert setup.block_length is not None
    inputs, draws = jax.vmap(ahead)(jnp.arange(setup.block_length))
    keys, steps = inputs.keys[:, 3], inputs.quota.sum(1)
    due = _regime(setup).plan(keys, state.learner, state.memory, setup.rollout_shapes, steps)
    return BlockPlan(inputs, draws, due)


def loop(
    setup: TrainingSetup, hparams: HParams, start: BlockState, planned: BlockPlan
) -> tuple[BlockState, Record]:
    """Play and learn, one iteration after the other. Returns the end and the records `[K, ...]`."""
    length, count = len(planned.inputs.active), planned.inputs.active.sum()
    formats: list[RowFormat] = []  # of a record, which is known once an iteration has been traced

    def goes_on(block: BlockState, index: Array) -> Array:
        going = (index < count) & (block.fault == Fault.NONE) & (block.episodes_left > 0)
        if block.recent is not None:
            going &= ~stopping.return_reached(block.recent, hparams.limits)
        return going

    def step(block: BlockState, inputs: tuple[Array, BlockPlan]) -> tuple[BlockState, Any]:
        block = block._replace(envs=unpack(block.envs))
        block, record = _iterate(setup, block, inputs[1], goes_on(block, inputs[0]))
        formats.append(RowFormat.of(record, 0, _PACKED))
        return block._replace(envs=pack(block.envs)), formats[0].pack(record)

    pack, unpack = packing(setup, start.envs)
    body = fusing.fusible(step) if setup.unroll > 1 else step
    with jax.named_scope("block"):
        end, rows = scan(body, start._replace(envs=pack(start.envs)), planned, length, goes_on)
    return end._replace(envs=unpack(end.envs)), formats[0].unpack(rows)


def _iterate(
    setup: TrainingSetup, block: BlockState, planned: BlockPlan, active: Array
) -> tuple[BlockState, Record]:
    """One iteration. It leaves a member that is not `active` as it is."""
    inputs, before = planned.inputs, block.learner
    inputs = inputs._replace(quota=jnp.where(active, inputs.quota, 0))
    if setup.unroll > 1:
        # An accelerator cuts the layers out of a computed vector in one launch, and out of a
        # given one in a launch each.
        flat = jnp.where(active, before.weights.flat, 0)
        before = before._replace(weights=before.weights._replace(flat=flat))
    envs, rollout, info = play(setup, before.weights, block.envs, inputs, planned.draws)
    envs, played = metrics.follow(setup, before.weights, envs, rollout, info)
    learner, memory, sums, _ = _regime(setup).train(
        planned.due, active, before, block.memory, rollout, setup.named(inputs.values)
    )
    finite = jnp.isfinite(sums.terms).all() & jnp.isfinite(learner.weights.flat).all()
    fault = iteration.env_fault(setup, rollout)
    fault = jnp.where(active, jnp.where((fault == 0) & ~finite, Fault.LOSS, fault), block.fault)
    good, recent = active & (fault == 0), block.recent
    if recent is not None:
        returns = setup.shards.sum(metrics.returns_row(played))
        recent = stopping.remember(recent, jnp.where(good, returns, 0))
    left = block.episodes_left - setup.shards.sum(played.ended.sum())
    after = BlockState(
        select(good, learner, block.learner),
        memory,
        envs,
        block.iterations + good,
        left,
        fault,
        recent,
    )
    return after, Record(played, sums)


def account(
    setup: TrainingSetup, state: State, planned: BlockPlan, end: BlockState, records: Record
) -> State:
    """The state after a block: with its counts, its metrics, and the regime's clocks moved on."""
    regime, quota = _regime(setup), planned.inputs.quota
    ran = jnp.arange(len(quota)) < end.iterations

    def completed(x: Array) -> Array:
        return select(ran, x, jnp.zeros_like(x))

    def measure(quota: Array, due: Any, record: Record) -> tuple[Array, Array]:
        valid, report = jnp.arange(setup.steps)[:, None] < quota, regime.report(due, record.sums)
        agent_rows = jnp.stack([report.metrics[name] for name in regime.metrics])
        rows = jnp.concatenate([metrics.rows(setup, record.played, valid), agent_rows])
        return rows, iteration.added_counts(setup, valid, record.played.ended, report)

    rows, added = map(completed, jax.vmap(measure)(quota, planned.due, records))

    def extend(window: Array, one: tuple[Array, Array, Array]) -> tuple[Array, None]:
        return jnp.where(one[0], metrics.extended(setup, window, *one[1:]), window), None

    # One after the other: a sum in any other order would depend on where the block began.
    shares = jax.vmap(functools.partial(iteration.share_of_full, setup))(quota)
    window, _ = lax.scan(extend, state.window, (ran, rows, shares), unroll=setup.unroll > 1)
    learner, memory = regime.moved_on(
        end.learner, end.memory, setup.rollout_shapes, completed(quota).sum()
    )
    values = planned.inputs.values[jnp.maximum(end.iterations - 1, 0)]
    return state._replace(
        iteration=state.iteration + end.iterations,
        counts=Counts(*counters.add(jnp.stack(state.counts), added.sum(0))),
        learner=learner,
        memory=memory,
        envs=end.envs,
        recent=stopping.remember_all(state.recent, rows[:, 0])
        if end.recent is None
        else end.recent,
        window=window,
        settings=jnp.where(end.iterations > 0, values, state.settings),
        fault=end.fault,
    )


def _regime(setup: TrainingSetup) -> BlockRegime:
    return cast(BlockRegime, setup.regime)
