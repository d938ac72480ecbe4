"""One member's life: its first state, and each iteration before and after collection."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core import counters, schedules
from jaxrl.core.control import for_any_member, select
from jaxrl.core.types import Minibatch, Report, Rollout, Weights
from jaxrl.engine import evolution, metrics, stopping
from jaxrl.engine.collect import Info, IterationInputs, collect, reset_envs
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import (
    RECENT_EPISODES,
    Counts,
    EnvStates,
    Fault,
    HParams,
    KeyPurpose,
    State,
    keys_for,
)
from jaxrl.envs.protocol import TRAINING_REWARD, TRAINING_TERMINATED, JaxEnv


def init(setup: TrainingSetup, hparams: HParams, weights: Weights | None, obs: Any = None) -> State:
    """`obs` are the first observations of Python envs; JAX envs are reset here."""
    zero, count = jnp.zeros(2, jnp.int32), setup.num_envs
    evolving = evolution.init(setup, hparams.seed)
    values = evolution.override(setup, evolving, schedules.read(hparams.table, jnp.int32(0), zero))
    env_state = None
    if isinstance(setup.env, JaxEnv):
        key = keys_for(hparams.seed, 0, KeyPurpose.FIRST_RESET, shard=setup.shards.index())[0]
        obs, env_state = reset_envs(setup.env, key, count, setup.named(values))
    carry = jnp.zeros((count, setup.regime.actor.carry_size))
    return State(
        iteration=jnp.int32(0),
        counts=Counts(*[zero] * len(Counts._fields)),
        learner=setup.regime.init(
            keys_for(hparams.seed, 0, KeyPurpose.WEIGHTS)[0], weights, setup.named(values)
        ),
        memory=setup.regime.init_memory(setup.rollout_shapes),
        envs=EnvStates(
            obs, env_state, jnp.ones(count, bool), carry, jnp.zeros(count), jnp.zeros(count)
        ),
        recent=jnp.zeros((RECENT_EPISODES, 2)),
        window=jnp.zeros((len(metrics.metric_names(setup)), 2)),
        settings=values,
        fault=jnp.int32(0),
        evolution=evolving,
    )


def current_settings(setup: TrainingSetup, state: State, hparams: HParams) -> Array:
    """The values `[S]` that the member's next iteration will use."""
    values = schedules.read(hparams.table, state.iteration, state.counts.env_steps)
    return evolution.override(setup, state.evolution, values)


def is_active(setup: TrainingSetup, state: State, hparams: HParams, until: Array) -> Array:
    """Whether the member has neither stopped nor completed `until` iterations."""
    return (stopping.stop_code(state, hparams.limits, setup.watch_return) == 0) & (
        state.iteration < until
    )


def begin(setup: TrainingSetup, state: State, hparams: HParams, active: Array) -> IterationInputs:
    """Work out the next iteration's settings, its keys, and how much each env is to play."""
    shard, total = setup.shards.index(), setup.num_envs * setup.shards.count
    if setup.episodes_per_env:
        quota = jnp.full(setup.num_envs, setup.episodes_per_env)
    else:  # a budget takes the first steps in time-major order
        left = counters.remaining(state.counts.env_steps, hparams.limits.env_steps)
        env = shard * setup.num_envs + jnp.arange(setup.num_envs)
        quota = jnp.minimum(lax.div(left + (total - 1 - env), total), setup.steps)
    purposes = (KeyPurpose.ACTIONS, KeyPurpose.STEPS, KeyPurpose.RESETS, KeyPurpose.LEARNING)
    keys = keys_for(hparams.seed, state.iteration, *purposes, shard=shard)
    return IterationInputs(
        active, current_settings(setup, state, hparams), jnp.where(active, quota, 0), keys
    )


def finish(
    setup: TrainingSetup,
    state: State,
    inputs: IterationInputs,
    collected: tuple[EnvStates, Rollout, Info],
    record: int = 0,
) -> tuple[State, Minibatch | None]:
    """Learn from the rollout and count it. An iteration that is not finite is left out whole."""
    envs, rollout, info = collected
    fault, before = env_fault(setup, rollout), state.learner
    sound = rollout._replace(valid=rollout.valid & (fault == 0)) if setup.undoes_faults else rollout
    if setup.env.shaped:
        ends = sound.terminated | (info[TRAINING_TERMINATED] > 0)
        reward = jnp.where(sound.valid, info[TRAINING_REWARD], 0)
        sound = sound._replace(reward=reward, terminated=ends, truncated=sound.truncated & ~ends)
    share = share_of_full(setup, inputs.quota if setup.env.skips_steps else sound.valid)
    learner, memory, report = setup.regime.learn(
        inputs.keys[3], before, state.memory, sound, setup.named(inputs.values), record, share
    )
    envs, played = metrics.follow(setup, before.weights, envs, rollout, info)
    own_rows = metrics.rows(setup, played, rollout.valid)
    agent_rows = jnp.stack([report.metrics[name] for name in setup.regime.metrics])
    finite = jnp.isfinite(agent_rows).all()
    if setup.undoes_faults:
        # Nothing then reads or selects over the weights, which are the most by far.
        weights = before.weights._replace(flat=learner.weights.flat)
        state = state._replace(
            learner=before._replace(weights=weights, optimizer=learner.optimizer)
        )
    else:
        finite &= jnp.isfinite(learner.weights.flat).all()
    fault = jnp.where((fault == 0) & ~finite, Fault.LOSS, fault)
    fault = jnp.where(inputs.active, fault, state.fault)
    good, returns = inputs.active & (fault == 0), own_rows[0]
    added = added_counts(setup, rollout.valid, played.ended, report)
    after = State(
        iteration=state.iteration + 1,
        counts=Counts(*counters.add(jnp.stack(state.counts), added)),
        learner=learner,
        memory=None,
        envs=envs,
        recent=stopping.remember(state.recent, returns),
        window=metrics.extended(
            setup, state.window, jnp.concatenate([own_rows, agent_rows]), share
        ),
        settings=inputs.values,
        fault=fault,
        evolution=evolution.score(state.evolution, returns),
    )
    # An inactive member's envs and memory have not moved, and a diverged one's no longer matter.
    kept = select(good, after, state._replace(memory=None, envs=envs))
    return kept._replace(memory=memory, envs=envs, fault=fault), report.minibatches


def share_of_full(setup: TrainingSetup, steps: Array) -> Array:
    """An iteration's share of a full one's steps, which `steps` add up to on this shard.

    It is exactly 1 unless the budget ends within the iteration.
    """
    if setup.episodes_per_env:
        return jnp.float32(1)
    made, full = setup.shards.sum(steps.sum()), setup.steps * setup.num_envs * setup.shards.count
    return jnp.where(made < full, made / full, 1.0)


def added_counts(setup: TrainingSetup, valid: Array, ended: Array, report: Report) -> Array:
    """What an iteration adds to each of the `Counts`, given its steps `[T, N]`."""
    steps, episodes = setup.shards.sum((valid.sum(), ended.sum()))
    return jnp.stack(
        [steps, episodes, report.gradient_steps, report.samples_trained, report.target_updates]
    )


def env_fault(setup: TrainingSetup, rollout: Rollout) -> Array:
    """The `Fault` of a rollout with a number that is not finite, or else 0."""

    def broken(tree: Any) -> Array:
        floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
        flags = [~jnp.isfinite(x).reshape(*rollout.valid.shape, -1).all(-1) for x in floats]
        return functools.reduce(jnp.logical_or, flags, jnp.array(False)) & rollout.valid

    # One reduction for both, in which an observation outranks a reward.
    rank = jnp.where(broken((rollout.obs, rollout.next_obs)), 2, broken(rollout.reward))
    worst = setup.shards.max(rank.max())
    return stopping.first_met([worst == 2, worst == 1])


def iterate(
    setup: TrainingSetup, state: State, hparams: HParams, active: Array, record: int = 0
) -> tuple[State, Minibatch | None]:
    """Run one iteration on JAX envs. It also returns the minibatches of `record` epochs."""
    inputs = begin(setup, state, hparams, active)
    return finish(
        setup, state, inputs, collect(setup, state.learner.weights, state.envs, inputs), record
    )


def advance(setup: TrainingSetup, state: State, hparams: HParams, until: Array) -> State:
    """Iterate until the member stops or has completed `until` iterations."""

    # The loop carries the counts as one array, since each array that it updates is a launch or two.
    def joined(state: State) -> tuple[State, Array]:
        counts: Any = jnp.stack(state.counts)
        return state._replace(counts=counts), is_active(setup, state, hparams, until)

    def parted(state: State) -> State:
        return state._replace(counts=Counts(*state.counts))

    def step(loop: tuple[State, Array]) -> tuple[State, Array]:
        return joined(iterate(setup, parted(loop[0]), hparams, loop[1])[0])

    with jax.named_scope("iterations"):  # by which profiles and the bench find this loop
        return parted(lax.while_loop(lambda loop: for_any_member(loop[1]), step, joined(state))[0])
