"""The training loop of one member. `train`, `Trainer` and `make` all run it.

It runs in blocks of `K` iterations, and a block has four parts:

1. `begin` and `plan` work out at once what the weights have no say in: the settings, the random
   draws, and when gradient steps and target updates fall due.
2. `play_and_learn` runs the iterations. It watches only what can end the block early: a number
   that is not finite, and the stops that depend on episodes.
3. `measure` finds the counts and the metrics of each iteration that ran.
4. `count` adds them to the state.

An iteration with replay is a few env steps and a gradient step, which cost less than their
bookkeeping, so its blocks are long. With epochs, and on Python envs, a block is one iteration. An
iteration has the same inputs, and is added up in the same order, wherever a block begins.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.accel import fusing
from jaxrl.core import counters, schedules
from jaxrl.core.control import for_any_member, for_each, scan, select
from jaxrl.core.counters import Counts
from jaxrl.core.rows import RowFormat
from jaxrl.core.types import Learner, Minibatch, Weights
from jaxrl.engine import curriculum, evolution, self_play, stopping
from jaxrl.engine.collector import Draws, IterationInputs, Played
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import (
    RECENT_EPISODES,
    EnvStates,
    Fault,
    HParams,
    KeyPurpose,
    Start,
    State,
    StopConditions,
    keys_for,
)
from jaxrl.engine.status import reopened
from jaxrl.learn.demonstrations import Demonstrations
from jaxrl.learn.regime import Due, Memory
from jaxrl.learn.updates import StepSums

_PACKED = 1024  # elements, up to which the parts of a record are written as one array
_PURPOSES = (KeyPurpose.ACTIONS, KeyPurpose.STEPS, KeyPurpose.RESETS, KeyPurpose.LEARNING)


class BlockPlan(NamedTuple):
    """What each iteration of a block is to do, `[K, ...]`. The active ones come first."""

    inputs: IterationInputs
    draws: Draws
    steps: Array  # the env steps on this shard
    due: Due


class BlockState(NamedTuple):
    """What one iteration of a block passes to the next."""

    learner: Learner  # its clocks, and the cursor of `memory`, stay as the block found them
    memory: Memory
    envs: EnvStates
    iterations: Array  # completed in this block
    fault: Array
    watch: stopping.Watch


class Record(NamedTuple):
    """What an iteration leaves for `measure`. That of one which did not complete is arbitrary."""

    played: Played
    sums: StepSums
    minibatches: Minibatch | None = None  # if they were asked for


class Tally(NamedTuple):
    """What each iteration of a block adds to the state, `[K, ...]`."""

    ran: Array  # whether it completed; if not, its counts and rows are zeros
    fault: Array  # as it stands afterwards
    counts: Array  # [K, counts]
    rows: Array  # [K, metrics, 2] as [total, count]
    returns: Array  # [K, 2] the first of those rows, which would cost a launch to cut out
    share: Array
    values: Array  # [K, S] its settings


def random_weights(setup: TrainingSetup, hparams: HParams) -> Weights:
    """Draw the weights that `init` would."""
    return setup.regime.actor.init(keys_for(hparams.seed, 0, KeyPurpose.WEIGHTS)[0])


def first_weights(
    setup: TrainingSetup,
    hparams: HParams,
    weights: Weights,
    start: Start | None,
    data: Demonstrations | None,
) -> Weights:
    """Return random `weights` with those of another run put in, and after any pretraining."""
    if start is not None:
        weights = start.weights._replace(
            flat=jnp.where(start.loaded, start.weights.flat, weights.flat)
        )
    if setup.pretraining is None or data is None:
        return weights
    values = schedules.read(hparams.table, jnp.int32(0), jnp.zeros(2, jnp.int32))
    key = keys_for(hparams.seed, 0, KeyPurpose.PRETRAINING)[0]
    return setup.pretraining(weights, data, key, setup.named(values))


def init(setup: TrainingSetup, hparams: HParams, weights: Weights | None) -> State:
    """Make a member's first state, with random weights unless some are given."""
    zero, seed, collector = jnp.zeros(2, jnp.int32), hparams.seed, setup.collector
    evolving = evolution.init(setup, seed)
    values = evolution.override(setup, evolving, schedules.read(hparams.table, jnp.int32(0), zero))
    settings = setup.named(values)
    reset_key = keys_for(seed, 0, KeyPurpose.FIRST_RESET, shard=collector.shards.index())[0]
    learner = setup.regime.init(keys_for(seed, 0, KeyPurpose.WEIGHTS)[0], weights, settings)
    return State(
        iteration=jnp.int32(0),
        counts=Counts(*[zero] * len(Counts._fields)),
        learner=learner,
        memory=setup.regime.init_memory(collector.rollout_shapes),
        envs=collector.start(reset_key, settings),
        recent=jnp.zeros((RECENT_EPISODES, 2)),
        window=jnp.zeros((len(setup.names.metrics), 2)),
        settings=values,
        fault=jnp.int32(0),
        evolution=evolving,
        standing=curriculum.init(setup),
        past=self_play.init(setup, learner.weights),
    )


def advance(setup: TrainingSetup, state: State, hparams: HParams, until: Array) -> State:
    """Run blocks until the member stops or has completed `until` iterations."""

    # The loop carries the counts as one array, since each array that it updates is a launch or two.
    def carried(state: State) -> tuple[State, Array]:
        counts: Any = jnp.stack(state.counts)
        return state._replace(counts=counts), upcoming(setup, state, hparams, until)

    def block(loop: tuple[State, Array]) -> tuple[State, Array]:
        state = loop[0]._replace(counts=Counts(*loop[0].counts))
        planned = plan(setup, state, begin(setup, state, hparams, loop[1]))
        state, tally, _ = run_block(setup, state, hparams.limits, planned)
        return carried(count(setup, state, tally))

    with jax.named_scope("iterations"):  # by which profiles and the bench find this loop
        state, _ = lax.while_loop(lambda loop: for_any_member(loop[1][0]), block, carried(state))
    return state._replace(counts=Counts(*state.counts))


def upcoming(setup: TrainingSetup, state: State, hparams: HParams, until: Array) -> Array:
    """Return which of the next iterations `[K]` will run, unless play or a fault ends them."""
    for every in setup.periods:
        until = state.iteration + jnp.minimum(
            until - state.iteration, every - state.iteration % every
        )

    def runs(then: State) -> Array:
        code = stopping.stop_code(then, hparams.limits, setup.watch_return)
        return (code == 0) & (then.iteration < until)

    return _ahead(setup, runs, state)


def begin(setup: TrainingSetup, state: State, hparams: HParams, active: Array) -> IterationInputs:
    """Work out the settings, the keys and the envs' quotas of the next `K` iterations."""
    collector = setup.collector

    def inputs(then: State, active: Array) -> IterationInputs:
        left = counters.remaining(then.counts.env_steps, hparams.limits.env_steps)
        quota, share = collector.quota(left)
        keys = keys_for(hparams.seed, then.iteration, *_PURPOSES, shard=collector.shards.index())
        values = current_settings(setup, then, hparams)
        found = IterationInputs(active, values, jnp.where(active, quota, 0), share, keys)
        if collector.hold_noise == 1:
            return found
        lasting = keys_for(hparams.seed, 0, KeyPurpose.HELD_NOISE, shard=collector.shards.index())
        return found._replace(keys=jnp.concatenate([lasting, keys[1:]]), iteration=then.iteration)

    return _ahead(setup, inputs, state, active)


def current_settings(setup: TrainingSetup, state: State, hparams: HParams) -> Array:
    """Return the values `[S]` that the member's next iteration will use."""
    level = curriculum.level_of(state)
    values = schedules.read(hparams.table, state.iteration, state.counts.env_steps, level)
    return evolution.override(setup, state.evolution, values)


def _ahead(setup: TrainingSetup, function: Callable[..., Any], state: State, *args: Any) -> Any:
    """Map `function(state, *args)` over the states at which the next `K` iterations would begin."""
    if setup.block_length == 1:
        results = function(state, *(x[0] for x in args))
        return jax.tree.map(lambda x: x[None], results)

    def after(done: Array, *args: Any) -> Any:
        steps = counters.add(state.counts.env_steps, done * setup.collector.steps_per_iteration)
        counts = state.counts._replace(env_steps=steps)
        return function(state._replace(iteration=state.iteration + done, counts=counts), *args)

    return jax.vmap(after)(jnp.arange(setup.block_length), *args)


def plan(
    setup: TrainingSetup, state: State, inputs: IterationInputs, draws: Draws = None
) -> BlockPlan:
    """Draw a block's random numbers unless they are given, and let the regime plan its work."""
    collector = setup.collector
    if draws is None:
        draws = for_each(lambda x: collector.draws(state.envs, x, setup.named(x.values)), inputs)
    steps = for_each(collector.steps_taken, inputs.quota, draws)
    due = setup.regime.plan(
        inputs.keys[:, 3], state.learner, state.memory, collector.rollout_shapes, steps
    )
    return BlockPlan(inputs, draws, steps, due)


def run_block(
    setup: TrainingSetup, state: State, limits: StopConditions, planned: BlockPlan, record: int = 0
) -> tuple[State, Tally, Minibatch | None]:
    """Run the planned iterations, or as many of them as the member is active for.

    Returns:
        The state with its new learner, memory and envs; the tally that `count` has yet to add to
        it; and for a block of one, the minibatches of the first `record` epochs.
    """
    setup, watch = setup.facing(state.past), stopping.Watch.of(state, limits, setup.watch_return)
    start = BlockState(state.learner, state.memory, state.envs, jnp.int32(0), state.fault, watch)
    if setup.stages.block and not record:
        end, records = setup.stages.block(setup, limits, start, planned)
    else:
        end, records = play_and_learn(setup, limits, start, planned, record)
    tally = measure(setup, planned, end, records)
    steps = jnp.where(tally.ran, planned.steps, 0).sum()
    shapes = setup.collector.rollout_shapes
    learner, memory = setup.regime.moved_on(end.learner, end.memory, shapes, steps)
    reached = state.iteration + end.iterations
    past = self_play.stored(setup, state.past, learner.weights, reached, end.iterations > 0)
    state = state._replace(learner=learner, memory=memory, envs=end.envs, past=past)
    return state, tally, jax.tree.map(lambda x: x[0], records.minibatches)


def play_and_learn(
    setup: TrainingSetup, limits: StopConditions, start: BlockState, planned: BlockPlan, record: int
) -> tuple[BlockState, Record]:
    """Run one iteration after the other. Return the end, and the records `[K, ...]`."""
    if setup.block_length == 1:
        only = jax.tree.map(lambda x: x[0], planned)
        end, records = iterate(setup, start, only, only.inputs.active, record)
        return end, jax.tree.map(lambda x: x[None], records)
    planned_count, (pack, unpack) = planned.inputs.active.sum(), setup.collector.packing(start.envs)
    formats: list[RowFormat] = []  # of a record, which is known once an iteration has been traced

    def goes_on(block: BlockState, index: Array) -> Array:
        return (index < planned_count) & (block.fault == Fault.NONE) & block.watch.goes_on(limits)

    def step(block: BlockState, inputs: tuple[Array, BlockPlan]) -> tuple[BlockState, Any]:
        active, weights = goes_on(block, inputs[0]), block.learner.weights
        if setup.on_accelerator:
            # An accelerator cuts the layers out of a computed vector in one launch, and out of a
            # given one in a launch each.
            weights = weights._replace(flat=jnp.where(active, weights.flat, 0))
        block = block._replace(envs=unpack(block.envs))
        block, record = iterate(setup, block, inputs[1], active, 0, weights)
        formats.append(RowFormat.of(record, 0, _PACKED))
        return block._replace(envs=pack(block.envs)), formats[0].pack(record)

    body = fusing.fusible(step) if setup.on_accelerator else step
    start = start._replace(envs=pack(start.envs))
    with jax.named_scope("block"):
        end, rows = scan(body, start, planned, setup.block_length, goes_on)
    return end._replace(envs=unpack(end.envs)), formats[0].unpack(rows)


def iterate(
    setup: TrainingSetup,
    block: BlockState,
    planned: BlockPlan,
    active: Array,
    record: int,
    weights: Weights | None = None,
) -> tuple[BlockState, Record]:
    """Run one iteration: play, learn, and keep the result only if all of it is finite.

    A member that is not `active` stays as it is. `weights` may hold a copy of the learner's own.
    """
    collector, regime, inputs, kept = setup.collector, setup.regime, planned.inputs, block.learner
    learner, settings = kept._replace(weights=weights or kept.weights), setup.named(inputs.values)

    quota = jnp.where(active, inputs.quota, 0)
    envs, rollout, played, env_fault = collector.play(
        learner.weights, block.envs, quota, planned.draws, settings
    )

    if regime.undoes_faults:
        rollout = rollout._replace(valid=rollout.valid & (env_fault == Fault.NONE))
    learner, memory, sums, minibatches = regime.train(
        planned.due, active, learner, block.memory, rollout, settings, inputs.share, record
    )

    finite = jax.tree.reduce(jnp.logical_and, jax.tree.map(_is_finite, sums.terms))
    if regime.undoes_faults:  # nothing then reads or selects over the weights, which are large
        flat = learner.weights.flat
        kept = kept._replace(weights=kept.weights._replace(flat=flat), optimizer=learner.optimizer)
    else:
        finite &= _is_finite(learner.weights.flat)
    fault = jnp.where(active, stopping.fault_of(env_fault, finite), block.fault)
    good = active & (fault == Fault.NONE)
    # An inactive member's envs and memory have not moved, and a diverged one's no longer matter.
    watch = block.watch.after(collector.returns(played)[None])
    after = BlockState(
        select(good, learner, kept), memory, envs, block.iterations + good, fault, watch
    )
    return after, Record(played, sums, minibatches)


def _is_finite(values: Array) -> Array:
    return jnp.isfinite(values).all()


def measure(setup: TrainingSetup, planned: BlockPlan, end: BlockState, records: Record) -> Tally:
    """Find the counts and the metrics of a block's iterations, all at once."""
    collector, regime = setup.collector, setup.regime

    def one(due: Due, played: Played, sums: StepSums) -> tuple[Array, Array, Array]:
        report = regime.report(due, sums)
        learnt = report.gradient_steps, report.samples_trained, report.target_updates
        agent_rows = jnp.stack([report.metrics[name] for name in regime.metrics])
        rows = jnp.concatenate([collector.rows(played), agent_rows])
        return jnp.stack([*collector.counts(played), *learnt]), rows, collector.returns(played)

    ran, inputs = jnp.arange(setup.block_length) < end.iterations, planned.inputs
    found: Any = for_each(one, planned.due, records.played, records.sums)
    counts, rows, returns = select(ran, found, jax.tree.map(jnp.zeros_like, found))
    return Tally(
        ran, jnp.where(ran, 0, end.fault), counts, rows, returns, inputs.share, inputs.values
    )


def count(setup: TrainingSetup, state: State, tally: Tally) -> State:
    """Add some iterations to the state's counts, recent returns, log window and curriculum."""
    by_step, iterations = len(setup.collector.metrics) - 1, tally.ran.sum()
    window = jnp.where(tally.ran[0], reopened(state.window, tally.share[0]), state.window)
    # The rows that count steps or episodes already weigh less in a short iteration.
    weighed = jnp.arange(len(window))[:, None] >= by_step
    rows = jnp.where(weighed, tally.share[:, None, None] * tally.rows, tally.rows)

    def add(sums: Any, one: tuple[Array, Array]) -> tuple[Any, None]:
        evolving = evolution.score(sums[1], one[1], tally.ran[0])
        return (sums[0] + one[0], evolving, curriculum.note(setup, sums[2], one[0])), None

    # One after the other: a sum in any other order would depend on where the block began.
    start, unroll = (
        (window, state.evolution, state.standing),
        setup.on_accelerator or len(rows) == 1,
    )
    (window, evolving, standing), _ = lax.scan(add, start, (rows, tally.returns), unroll=unroll)
    last = jnp.maximum(iterations - 1, 0) if len(tally.ran) > 1 else 0
    state = state._replace(
        iteration=state.iteration + iterations,
        counts=Counts(*counters.add(jnp.stack(state.counts), tally.counts.sum(0))),
        recent=stopping.remember(state.recent, tally.returns),
        window=window,
        settings=jnp.where(iterations > 0, tally.values[last], state.settings),
        fault=tally.fault[-1],
        evolution=evolving,
        standing=standing,
    )
    return curriculum.checked(setup, state, iterations > 0)
