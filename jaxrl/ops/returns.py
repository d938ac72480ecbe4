"""Discounted sums over time. Every array is time-major."""

from __future__ import annotations

from collections.abc import Callable

import chex
import jax.numpy as jnp
from jax import Array, lax

Recurrence = Callable[..., Array]  # `recurrence`, or a kernel in its place


def recurrence(decay: Array, values: Array, *, reverse: bool = False) -> Array:
    """`out[t] = values[t] + decay[t] * out[t - 1]` (`t + 1` in reverse), starting from 0."""
    chex.assert_equal_shape([decay, values])

    def combine(before: tuple[Array, Array], after: tuple[Array, Array]) -> tuple[Array, Array]:
        return before[0] * after[0], after[1] + after[0] * before[1]

    def step(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        total = inputs[1] + inputs[0] * total
        return total, total

    def as_tree(*xs: Array) -> Array:
        # Fused into a reduction that reads it, the tree takes XLA's GPU compiler minutes.
        return lax.optimization_barrier(lax.associative_scan(combine, xs, reverse=reverse)[1])

    if len(values) == 1:
        return values
    # An accelerator pays for each step's launch; a CPU pays more to compile the tree.
    return lax.platform_dependent(
        decay,
        values,
        cpu=lambda *xs: lax.scan(step, jnp.zeros_like(values[0]), xs, reverse=reverse)[1],
        default=as_tree,
    )


def running_sums(
    values: Array,
    done: Array,
    valid: Array,
    start: Array,
    discount: Array | float = 1.0,
    recurrence: Recurrence = recurrence,
) -> tuple[Array, Array]:
    """Each episode's sum so far at every step, and the sum to start the next rollout from."""
    ended = done & valid
    decay = jnp.where(valid, discount, 1.0) * jnp.concatenate(
        [jnp.ones_like(ended[:1]), ~ended[:-1]]
    )
    own = jnp.where(valid, values, 0.0)
    # Not `.at[0].add`: a scatter would split an inlined kernel.
    sums = recurrence(decay, jnp.concatenate([own[:1] + decay[:1] * start, own[1:]]))
    return sums, jnp.where(ended[-1], 0.0, sums[-1])


def episode_sums(values: Array, ended: Array, valid: Array, start: Array) -> tuple[Array, Array]:
    """Each env's sum over the episodes that ended, and its sum so far in the one that goes on.

    `start` is that sum before the first step. No step waits for another, unlike in `running_sums`.
    """
    time = jnp.arange(len(values))[:, None]
    last_end = jnp.where(ended & valid, time, -1).max(0)
    closed = jnp.where(valid & (time <= last_end), values, 0.0).sum(0)
    going = jnp.where(valid & (time > last_end), values, 0.0).sum(0)
    return jnp.where(last_end < 0, 0.0, start + closed), jnp.where(last_end < 0, start, 0.0) + going


def lambda_returns(
    reward: Array,
    next_value: Array,
    terminated: Array,
    done: Array,
    valid: Array,
    gamma: Array | float,
    lambda_: Array | float,
    recurrence: Recurrence = recurrence,
) -> Array:
    """`G[t] = r[t] + gamma * ((1 - lambda) * V(s') + lambda * G[t + 1])`.

    Less the values, these are generalised advantages (Schulman et al. 2016); with max Q for V they
    are Peng's Q(lambda) targets. `next_value` is of each step's true successor. The trace is cut
    wherever an episode or the valid data ends, and only termination stops the bootstrap.
    """
    chex.assert_equal_shape([reward, next_value, terminated, done, valid])
    goes_on = ~done & jnp.concatenate([valid[1:], jnp.zeros_like(valid[:1])])
    trace = jnp.where(goes_on, lambda_, 0.0)
    own = reward + gamma * (1 - trace) * jnp.where(terminated, 0.0, next_value)
    return recurrence(gamma * trace, jnp.where(valid, own, 0.0), reverse=True)


def n_step_returns(
    reward: Array, terminated: Array, done: Array, valid: Array, gamma: Array | float, n: int
) -> tuple[Array, Array, Array]:
    """For each of the first `L` of `L + n - 1` steps: the sum of up to `n` discounted rewards, the
    discount of the value that follows them, and the index of the last step taken."""
    chex.assert_equal_shape([reward, terminated, done, valid])
    chex.assert_rank(reward, 2)
    start = jnp.arange(len(reward) - n + 1)
    if n == 1:
        return (
            reward,
            jnp.where(terminated, 0.0, gamma),
            jnp.broadcast_to(start[:, None], reward.shape),
        )
    steps = jnp.arange(n)[:, None] + start  # [n, L]
    ends_before = jnp.cumsum(done[steps], 0) - done[steps]
    taken = valid[steps] & (ends_before == 0)
    total = jnp.where(taken, gamma ** jnp.arange(n)[:, None, None] * reward[steps], 0.0).sum(0)
    count = jnp.maximum(taken.sum(0), 1)
    discount = jnp.where((taken & terminated[steps]).any(0), 0.0, gamma**count)
    return total, discount, start[:, None] + count - 1
