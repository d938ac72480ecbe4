"""Collecting a rollout from Python envs. They step in one pool, with `P * N` rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.control import select
from jaxrl.core.spaces import env_action
from jaxrl.core.types import Rollout, Weights
from jaxrl.envs.protocol import EnvPool, Outcome
from jaxrl.training.collect import Info
from jaxrl.training.job import Job
from jaxrl.training.population import for_each
from jaxrl.training.state import Envs


class Place(NamedTuple):
    """Where the envs stand. Without a core the carry is None, and no transfer is spent on it."""

    obs: Any
    first: Any
    carry: Any


class Step(NamedTuple):
    place: Place  # before the step
    action: Any
    valid: Any
    outcome: Outcome


Act = Callable[[Any, Any, Any], tuple[Array, Array | None]]  # `act` from `obs` on


def by_member(tree: Any, members: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(members, len(x) // members, *x.shape[1:]), tree)


def act(
    job: Job, weights: Weights, values: Array, noise: Any, obs: Any, time: Array, memory: Any
) -> tuple[Array, Array | None]:
    """Every env's action and next carry. With a core, `memory` is `(first, active, carry)`.

    `noise` is drawn ahead `[P, T, N, ...]`, or a key for each member, or None for greedy actions.
    """
    actor = job.agent.actor

    def member(weights: Weights, values: Array, noise: Any, obs: Any, memory: Any) -> Any:
        count = len(jax.tree.leaves(obs)[0])
        first, active, carry = memory or (*jnp.ones((2, count), bool), jnp.zeros((count, 0)))
        if noise is not None and noise.ndim == 0:
            noise = actor.noise(jax.random.fold_in(noise, time), (count,))
        elif noise is not None:
            noise = noise[time]
        outputs, after = actor.bind(weights)(obs, first, carry)
        action = actor.choose(outputs, obs, noise, job.named(values))
        return action, None if memory is None else select(active, after, carry)

    result = for_each(member, weights, values, noise, *by_member((obs, memory), len(values)))
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), result)


class Walk:
    """A pool of envs and where they stand."""

    def __init__(self, job: Job, pool: EnvPool, place: Place) -> None:
        self.job, self.pool, self.place = job, pool, place
        self._bounds = job.env.action_bounds({})

    @classmethod
    def at(cls, job: Job, pool: EnvPool, envs: Envs) -> Walk:
        place = Place(envs.obs, envs.first, envs.carry if envs.carry.size else None)
        return cls(job, pool, jax.tree.map(lambda x: np.array(x).reshape(-1, *x.shape[2:]), place))

    def step(self, act: Act, time: int, active: np.ndarray) -> Step:
        obs, first, carry = before = self.place
        chosen, carry = act(obs, time, None if carry is None else (first, active, carry))
        action = np.asarray(chosen)
        taken = env_action(self.job.env.spec.action, action, self._bounds)
        obs, outcome = self.pool.step(taken, active)
        first = np.where(active, outcome.terminated | outcome.truncated, first)
        self.place = Place(obs, first, None if carry is None else np.asarray(carry))
        return Step(before, action, active, outcome)

    def steps(self, act: Act, quota: np.ndarray, whole_episodes: bool) -> Iterator[Step]:
        """Until every env has met its quota."""
        time = 0
        while np.count_nonzero(active := quota > 0):
            yield self.step(act, time, active)
            quota = quota - (active & self.place.first if whole_episodes else active)
            time += 1

    def collect(self, act: Act, quota: np.ndarray) -> list[Step]:
        steps = list(self.steps(act, quota, self.job.episodes_per_env is not None))
        return steps or [self.step(act, 0, quota > 0)]  # no env moves, but all gets compiled


def as_collected(envs: Envs, steps: Step, end: Place) -> tuple[Envs, Rollout, Info]:
    """What the device's collector would have returned for each member."""
    members = len(envs.first)
    steps = jax.vmap(lambda step: by_member(step, members), out_axes=1)(steps)
    (obs, first, carry), (next_obs, *flags, info) = steps.place, steps.outcome
    carry = jnp.zeros((*first.shape, 0)) if carry is None else carry
    rollout = Rollout._make((obs, first, carry, steps.action, *flags, next_obs, steps.valid))
    obs, first, carry = by_member(end, members)
    return (
        envs._replace(obs=obs, first=first, carry=envs.carry if carry is None else carry),
        rollout,
        info,
    )
