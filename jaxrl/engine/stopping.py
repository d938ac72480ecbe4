"""Why a member has stopped. It follows from its state and limits, so new limits can restart it."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxrl.core import counters
from jaxrl.core.differentiation import off_zero
from jaxrl.engine.state import RECENT_EPISODES, Fault, State, StopConditions

# By code. Where several are met in one iteration, the first here is the reason.
REASONS = (None, "diverged", "iterations", "env_steps", "episodes", "mean_return")


def remember(recent: Array, returns: Array) -> Array:
    """Add an iteration's `[total, count]` of returns, if any episode ended in it."""
    return jnp.where(returns[1] > 0, jnp.concatenate([returns[None], recent[:-1]]), recent)


def remember_all(recent: Array, returns: Array) -> Array:
    """The same as `remember` for each row of `returns` `[K, 2]` in turn."""
    rows = jnp.concatenate([returns[::-1], recent])
    kept = rows[:, 1] > 0
    places = jnp.where(kept, jnp.cumsum(kept) - 1, len(recent))
    return recent.at[places].set(rows, mode="drop")


def recent_return(recent: Array) -> tuple[Array, Array]:
    """The mean over the fewest latest iterations that hold 100 episodes, and their number."""
    newer = jnp.cumsum(recent[:, 1]) - recent[:, 1]
    total, count = jnp.where(newer[:, None] < RECENT_EPISODES, recent, 0).sum(0)
    return total / off_zero(count), count


def return_reached(recent: Array, limits: StopConditions) -> Array:
    """Whether the mean return of enough recent episodes has reached its limit."""
    mean, count = recent_return(recent)
    return (count >= RECENT_EPISODES) & (mean >= limits.mean_return)


def stop_code(state: State, limits: StopConditions, watch_return: bool) -> Array:
    """Why the member has stopped, as a number, or 0 if it goes on."""
    met = [
        state.fault != Fault.NONE,
        state.iteration >= limits.iterations,
        counters.remaining(state.counts.env_steps, limits.env_steps) == 0,
        counters.remaining(state.counts.episodes, limits.episodes) == 0,
    ]
    if watch_return:
        met.append(return_reached(state.recent, limits))
    return first_met(met)


def first_met(conditions: list[Array]) -> Array:
    """The position of the first true one, counted from 1; 0 if there is none."""
    code = jnp.int32(0)
    for position, condition in reversed(list(enumerate(conditions, 1))):
        code = jnp.where(condition, position, code)
    return code
