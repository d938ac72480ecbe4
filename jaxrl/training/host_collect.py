"""Collecting a rollout from Python envs. They step in one pool, with `P * N` rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core.control import select
from jaxrl.core.spaces import action_mapping
from jaxrl.core.types import Rollout, Weights
from jaxrl.envs.protocol import EnvPool, StepOutcome
from jaxrl.ops.rows import merge_axes
from jaxrl.training.collect import Info
from jaxrl.training.population import for_each
from jaxrl.training.setup import TrainingSetup
from jaxrl.training.state import EnvStates


class Timestep(NamedTuple):
    """Where the envs stand. Without a core the carry is None, and no transfer is spent on it."""

    obs: Any
    first: Any
    carry: Any

    @classmethod
    def of(cls, envs: EnvStates) -> Timestep:
        return merge_axes(cls(envs.obs, envs.first, envs.carry if envs.carry.size else None))

    def memory(self, active: Any) -> Any:
        return None if self.carry is None else (self.first, active, self.carry)


class HostStep(NamedTuple):
    timestep: Timestep  # before the step
    action: Any
    valid: Any
    outcome: StepOutcome


Decision = tuple[Any, Any]  # every env's action, and with a core its next carry
Act = Callable[[Any, int, Any], Decision]  # `act` from `obs` on


def by_member(tree: Any, members: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(members, len(x) // members, *x.shape[1:]), tree)


def act(
    setup: TrainingSetup,
    weights: Weights,
    values: Array,
    noise: Any,
    obs: Any,
    time: Array,
    memory: Any,
) -> Decision:
    """With a core, `memory` is `(first, active, carry)`.

    `noise` is drawn ahead `[P, T, N, ...]`, or a key for each member, or None for greedy actions.
    """
    actor = setup.agent.actor
    if noise is not None and noise.ndim > 1:
        noise = lax.dynamic_index_in_dim(noise, time, 1, False, allow_negative_indices=False)

    def member(weights: Weights, values: Array, noise: Any, obs: Any, memory: Any) -> Any:
        count = len(jax.tree.leaves(obs)[0])
        first, active, carry = memory or (*jnp.ones((2, count), bool), jnp.zeros((count, 0)))
        if noise is not None and noise.ndim == 0:
            noise = actor.noise(jax.random.fold_in(noise, time), (count,))
        outputs, after = actor.bind(weights)(obs, first, carry)
        action = actor.choose(outputs, obs, noise, setup.named(values))
        return action, None if memory is None else select(active, after, carry)

    result = for_each(member, weights, values, noise, *by_member((obs, memory), len(values)))
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), result)


class HostCollector:
    """A pool of envs and where they stand."""

    def __init__(self, setup: TrainingSetup, pool: EnvPool, timestep: Timestep) -> None:
        self.setup, self.pool, self.timestep = setup, pool, timestep
        self._to_env = action_mapping(setup.env.spec.action, setup.env.action_bounds({}))

    @classmethod
    def at(cls, setup: TrainingSetup, pool: EnvPool, envs: EnvStates) -> HostCollector:
        return cls(setup, pool, Timestep.of(jax.tree.map(np.array, envs)))

    def step(self, decision: Decision | None, act: Any, time: int, active: np.ndarray) -> HostStep:
        """With `decision` if it has been made already, and otherwise with that of `act`."""
        before = self.timestep
        chosen, carry = decision or act(before.obs, time, before.memory(active))
        action = np.asarray(chosen)
        obs, outcome = self.pool.step(self._to_env(action), active)
        first = outcome.terminated | outcome.truncated
        if b"\0" in active.tobytes():  # `not active.all()`, without a NumPy reduction
            first = np.where(active, first, before.first)
        self.timestep = Timestep(obs, first, None if carry is None else np.asarray(carry))
        return HostStep(before, action, active, outcome)

    def episodes(
        self, first_decision: Decision | None, act: Act | None, quota: np.ndarray
    ) -> Iterator[HostStep]:
        """Until every env has ended its quota of episodes."""
        time = 0
        while np.count_nonzero(active := quota > 0):
            yield self.step(None if time else first_decision, act, time, active)
            quota = quota - (active & self.timestep.first)
            time += 1

    def collect(
        self, first_decision: Decision, act: Act | None, quota: np.ndarray
    ) -> list[HostStep]:
        """`first_decision` is the first step's choice, and `act` makes any later one's."""
        if self.setup.episodes_per_env is None:
            schedule = _active_by_step(tuple(quota.tolist()))
            steps = [
                self.step(None if time else first_decision, act, time, who)
                for time, who in schedule
            ]
        else:
            steps = list(self.episodes(first_decision, act, quota))
        # With no quota no env moves, but all gets compiled.
        return steps or [self.step(None if act else first_decision, act, 0, quota > 0)]


@functools.lru_cache(1)
def _active_by_step(quota: tuple[int, ...]) -> list[tuple[int, np.ndarray]]:
    """Each time, and the envs that step then. It changes only when a member stops."""
    return list(enumerate(np.arange(max(quota))[:, None] < quota))


def as_collected(
    envs: EnvStates, steps: HostStep, end: Timestep
) -> tuple[EnvStates, Rollout, Info]:
    """What the device's collector would have returned for each member."""
    members = len(envs.first)
    steps = jax.vmap(lambda step: by_member(step, members), out_axes=1)(steps)
    (obs, first, carry), (next_obs, *flags, info) = steps.timestep, steps.outcome
    carry = jnp.zeros((*first.shape, 0)) if carry is None else carry
    rollout = Rollout._make((obs, first, carry, steps.action, *flags, next_obs, steps.valid))
    obs, first, carry = by_member(end, members)
    return (
        envs._replace(obs=obs, first=first, carry=envs.carry if carry is None else carry),
        rollout,
        info,
    )
