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
from jaxrl.training.state import RECENT_EPISODES, Counts, Envs, Hyper, Purpose, State, keys_for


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
    learner, memory, report = job.agent.learn(
        turn.keys[3], state.learner, state.memory, rollout, job.named(turn.values), record
    )
    envs, own_rows = metrics.measure(job, state.learner.weights, envs, rollout, info)
    agent_rows = jnp.stack([report.metrics[name] for name in job.agent.metrics])
    fault = jnp.where(turn.active, _fault(job, rollout, agent_rows, learner.weights), state.fault)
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
    return Counts(*map(counters.add, counts, added))


def _fault(job: Job, rollout: Rollout, losses: Array, weights: Weights) -> Array:
    def broken(tree: Any) -> Array:
        floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
        flags = [
            (~jnp.isfinite(x).reshape(*rollout.valid.shape, -1) & rollout.valid[..., None]).any()
            for x in floats
        ]
        return job.shards.max(jnp.int32(sum(flags))) > 0

    loss = ~(jnp.isfinite(losses).all() & jnp.isfinite(weights.flat).all())
    return stopping.first_met(
        [broken((rollout.obs, rollout.next_obs)), broken(rollout.reward), loss]
    )


def iterate(
    job: Job, state: State, hyper: Hyper, active: Array, record: int = 0
) -> tuple[State, Minibatch | None]:
    turn = begin(job, state, hyper, active)
    return finish(job, state, turn, collect(job, state.learner.weights, state.envs, turn), record)


def advance(job: Job, state: State, hyper: Hyper, until: Array) -> State:
    """Iterate until the member stops or has completed `until` iterations."""

    def step(loop: tuple[State, Array]) -> tuple[State, Array]:
        state, _ = iterate(job, loop[0], hyper, loop[1])
        return state, is_active(job, state, hyper, until)

    start = (state, is_active(job, state, hyper, until))
    return lax.while_loop(lambda loop: for_any_member(loop[1]), step, start)[0]
