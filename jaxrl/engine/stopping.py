"""Why a member has stopped. It follows from its state and limits, so new limits can restart it."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.core import counters
from jaxrl.core.differentiation import off_zero
from jaxrl.engine.state import RECENT_EPISODES, Fault, State, StopConditions

# By code. Where several are met in one iteration, the first here is the reason.
REASONS = (None, "diverged", "iterations", "env_steps", "episodes", "mean_return")


def stop_code(state: State, limits: StopConditions, watch_return: bool) -> Array:
    """Return the index in `REASONS` of why the member has stopped, or 0 if it goes on."""
    met = [
        state.fault != Fault.NONE,
        state.iteration >= limits.iterations,
        counters.remaining(state.counts.env_steps, limits.env_steps) == 0,
        *Watch.of(state, limits, watch_return).met(limits),
    ]
    code = jnp.int32(0)
    for position, condition in reversed(list(enumerate(met, 1))):
        code = jnp.where(condition, position, code)
    return code


class Watch(NamedTuple):
    """What the stops that depend on play need to know. A block keeps it up as it runs."""

    episodes_left: Array
    recent: Array | None  # as in `State`, if some member stops on its mean return

    @classmethod
    def of(cls, state: State, limits: StopConditions, watch_return: bool) -> Watch:
        left = counters.remaining(state.counts.episodes, limits.episodes)
        return cls(left, state.recent if watch_return else None)

    def after(self, returns: Array) -> Watch:
        """Return the watch after some iterations, given their `[total, count]` of returns."""
        recent = None if self.recent is None else remember(self.recent, returns)
        return Watch(self.episodes_left - jnp.int32(returns[:, 1]).sum(), recent)

    def met(self, limits: StopConditions) -> list[Array]:
        """Return whether each of these stops is met, in the order of `REASONS`."""
        if self.recent is None:
            return [self.episodes_left <= 0]
        mean, count = recent_return(self.recent)
        return [self.episodes_left <= 0, (count >= RECENT_EPISODES) & (mean >= limits.mean_return)]

    def goes_on(self, limits: StopConditions) -> Array:
        return ~jnp.stack(self.met(limits)).any()


def fault_of(env_fault: Array, finite: Array) -> Array:
    """Return an iteration's `Fault`, from that of its envs and whether its update was finite."""
    return jnp.where((env_fault == Fault.NONE) & ~finite, Fault.LOSS, env_fault)


def remember(recent: Array, returns: Array) -> Array:
    """Add each iteration's `[total, count]` of returns `[K, 2]`, if any episode ended in it."""
    rows = jnp.concatenate([returns[::-1], recent])
    if len(returns) == 1:  # the same, with no scatter
        return jnp.where(returns[0, 1] > 0, rows[:-1], recent)
    kept = rows[:, 1] > 0
    places = jnp.where(kept, jnp.cumsum(kept) - 1, len(recent))
    return recent.at[places].set(rows, mode="drop")


def recent_return(recent: Array) -> tuple[Array, Array]:
    """Return the mean and the count over the fewest latest iterations that hold 100 episodes."""
    newer = jnp.cumsum(recent[:, 1]) - recent[:, 1]
    total, count = jnp.where(newer[:, None] < RECENT_EPISODES, recent, 0).sum(0)
    return total / off_zero(count), count
