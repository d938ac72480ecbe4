"""One member's life: its first state, and each iteration before and after collection."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core import counters, schedules
from jaxrl.core.control import for_any_member, select
from jaxrl.core.types import Minibatch, Report, Rollout, Weights
from jaxrl.envs.protocol import JaxEnv
from jaxrl.training import evolution, metrics, stopping
from jaxrl.training.collect import Info, Turn, collect, reset_envs
from jaxrl.training.job import Job
from jaxrl.training.state import (
    RECENT_EPISODES,
    Counts,
    Envs,
    Fault,
    Hyper,
    Purpose,
    State,
    keys_for,
)


def init(job: Job, hyper: Hyper, weights: Weights | None, obs: Any = None) -> State:
    """`obs` are the first observations of Python envs; JAX envs are reset here."""
    zero, count = jnp.zeros(2, jnp.int32), job.num_envs
    evolving = evolution.init(job, hyper.seed)
    values = evolution.override(job, evolving, schedules.read(hyper.table, jnp.int32(0), zero))
    env_state = None
    if isinstance(job.env, JaxEnv):
        key = keys_for(hyper.seed, 0, Purpose.FIRST_RESET, shard=job.shards.index())[0]
        obs, env_state = reset_envs(job.env, key, count, job.named(values))
    carry = jnp.zeros((count, job.agent.actor.carry_size))
    return State(
        iteration=jnp.int32(0),
        counts=Counts(*[zero] * len(Counts._fields)),
        learner=job.agent.init(keys_for(hyper.seed, 0, Purpose.WEIGHTS)[0], weights),
        memory=job.agent.init_memory(job.rollout_shapes),
        envs=Envs(obs, env_state, jnp.ones(count, bool), carry, jnp.zeros(count), jnp.zeros(count)),
        recent=jnp.zeros((RECENT_EPISODES, 2)),
        window=jnp.zeros((len(metrics.metric_names(job)), 2)),
        settings=values,
        fault=jnp.int32(0),
        evolution=evolving,
    )


def current_settings(job: Job, state: State, hyper: Hyper) -> Array:
    values = schedules.read(hyper.table, state.iteration, state.counts.env_steps)
    return evolution.override(job, state.evolution, values)


def is_active(job: Job, state: State, hyper: Hyper, until: Array) -> Array:
    return (stopping.stop_code(state, hyper.limits, job.watch_return) == 0) & (
        state.iteration < until
    )


def begin(job: Job, state: State, hyper: Hyper, active: Array) -> Turn:
    shard, total = job.shards.index(), job.num_envs * job.shards.count
    if job.episodes_per_env:
        quota = jnp.full(job.num_envs, job.episodes_per_env)
    else:  # a budget takes the first steps in time-major order
        left = counters.remaining(state.counts.env_steps, hyper.limits.env_steps)
        env = shard * job.num_envs + jnp.arange(job.num_envs)
        quota = jnp.minimum(lax.div(left + (total - 1 - env), total), job.steps)
    purposes = (Purpose.ACTIONS, Purpose.STEPS, Purpose.RESETS, Purpose.LEARNING)
    keys = keys_for(hyper.seed, state.iteration, *purposes, shard=shard)
    return Turn(active, current_settings(job, state, hyper), jnp.where(active, quota, 0), keys)


def finish(
    job: Job, state: State, turn: Turn, collected: tuple[Envs, Rollout, Info], record: int = 0
) -> tuple[State, Minibatch | None]:
    """Learn from the rollout and count it. An iteration that is not finite is left out whole."""
    envs, rollout, info = collected
    fault, before = _env_fault(job, rollout), state.learner
    sound = rollout._replace(valid=rollout.valid & (fault == 0)) if job.undoes_faults else rollout
    learner, memory, report = job.agent.learn(
        turn.keys[3], before, state.memory, sound, job.named(turn.values), record
    )
    envs, own_rows = metrics.measure(job, before.weights, envs, rollout, info)
    agent_rows = jnp.stack([report.metrics[name] for name in job.agent.metrics])
    finite = jnp.isfinite(agent_rows).all()
    if job.undoes_faults:
        # Nothing then reads or selects over the weights, which are the most by far.
        weights = before.weights._replace(flat=learner.weights.flat)
        state = state._replace(
            learner=before._replace(weights=weights, optimizer=learner.optimizer)
        )
    else:
        finite &= jnp.isfinite(learner.weights.flat).all()
    fault = jnp.where((fault == 0) & ~finite, Fault.LOSS, fault)
    fault = jnp.where(turn.active, fault, state.fault)
    good, returns = turn.active & (fault == 0), own_rows[0]
    after = State(
        iteration=state.iteration + 1,
        counts=_counted(job, state.counts, rollout, report),
        learner=learner,
        memory=None,
        envs=envs,
        recent=stopping.remember(state.recent, returns),
        window=state.window + jnp.concatenate([own_rows, agent_rows]),
        settings=turn.values,
        fault=fault,
        evolution=evolution.score(state.evolution, returns),
    )
    # An inactive member's envs and memory have not moved, and a diverged one's no longer matter.
    kept = select(good, after, state._replace(memory=None, envs=envs))
    return kept._replace(memory=memory, envs=envs, fault=fault), report.minibatches


def _counted(job: Job, counts: Counts, rollout: Rollout, report: Report) -> Counts:
    steps, episodes = job.shards.sum((rollout.valid.sum(), (rollout.valid & rollout.done).sum()))
    added = Counts(
        steps, episodes, report.gradient_steps, report.samples_trained, report.target_updates
    )
    return Counts(*counters.add(jnp.stack(counts), jnp.stack(added)))


def _env_fault(job: Job, rollout: Rollout) -> Array:
    def broken(tree: Any) -> Array:
        floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
        flags = [
            (~jnp.isfinite(x).reshape(*rollout.valid.shape, -1) & rollout.valid[..., None]).any()
            for x in floats
        ]
        return job.shards.max(jnp.int32(sum(flags))) > 0

    return stopping.first_met([broken((rollout.obs, rollout.next_obs)), broken(rollout.reward)])


def iterate(
    job: Job, state: State, hyper: Hyper, active: Array, record: int = 0
) -> tuple[State, Minibatch | None]:
    turn = begin(job, state, hyper, active)
    return finish(job, state, turn, collect(job, state.learner.weights, state.envs, turn), record)


def advance(job: Job, state: State, hyper: Hyper, until: Array) -> State:
    """Iterate until the member stops or has completed `until` iterations."""

    # The loop carries the counts as one array, since each array that it updates is a launch or two.
    def joined(state: State) -> tuple[State, Array]:
        return state._replace(counts=jnp.stack(state.counts)), is_active(job, state, hyper, until)  # type: ignore[arg-type]

    def parted(state: State) -> State:
        return state._replace(counts=Counts(*state.counts))

    def step(loop: tuple[State, Array]) -> tuple[State, Array]:
        return joined(iterate(job, parted(loop[0]), hyper, loop[1])[0])

    with jax.named_scope("iterations"):  # by which profiles and the bench find this loop
        return parted(lax.while_loop(lambda loop: for_any_member(loop[1]), step, joined(state))[0])
