"""Returns and other discounted sums over time. Arrays are time-major, `[T, N]`."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

Recurrence = Callable[..., Array]  # `recurrence`, or a GPU kernel that computes the same


def recurrence(decay: Array, values: Array, *, reverse: bool = False) -> Array:
    """Compute `out[t] = values[t] + decay[t] * out[t - 1]`, starting from 0.

    Both arrays are `[T, ...]`. With `reverse`, time runs backwards and `out[t + 1]` is used.
    """
    assert decay.shape == values.shape

    def combine(before: tuple[Array, Array], after: tuple[Array, Array]) -> tuple[Array, Array]:
        return before[0] * after[0], after[1] + after[0] * before[1]

    def step(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        total = inputs[1] + inputs[0] * total
        return total, total

    def as_tree(*xs: Array) -> Array:
        # Without the barrier, XLA's GPU compiler fuses the scan into a later reduction, and then
        # takes minutes to compile it.
        return lax.optimization_barrier(lax.associative_scan(combine, xs, reverse=reverse)[1])

    if len(values) == 1:
        return values
    # An accelerator launches a kernel for each step of a loop, so it gets the parallel scan.
    # On a CPU the loop is better, because it compiles faster.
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
    """Compute the discounted sum of `values` since the start of the episode, at every step.

    Args:
        values: What to sum, such as rewards, `[T, N]`.
        done: Where an episode ended, `[T, N]`.
        valid: Which steps were taken, `[T, N]`. The others leave the sum as it is.
        start: The sums before the first step, `[N]`.
        discount: The factor by which the sum shrinks at each step.
        recurrence: The function that computes the linear recurrence.

    Returns:
        The sums `[T, N]`, and the `start` of the next rollout.
    """
    ended = done & valid
    decay = jnp.where(valid, discount, 1.0) * jnp.concatenate(
        [jnp.ones_like(ended[:1]), ~ended[:-1]]
    )
    own = jnp.where(valid, values, 0.0)
    # `.at[0].add` would be a scatter, which `accel.cpu.jit_small` cannot put inside a kernel.
    sums = recurrence(decay, jnp.concatenate([own[:1] + decay[:1] * start, own[1:]]))
    return sums, jnp.where(ended[-1], 0.0, sums[-1])


def episode_sums(values: Array, ended: Array, valid: Array, start: Array) -> tuple[Array, Array]:
    """Sum `values` over episodes, without the loop over time that `running_sums` needs.

    Args:
        values: What to sum, such as rewards, `[T, N]`.
        ended: Where an episode ended, `[T, N]`.
        valid: Which steps were taken, `[T, N]`.
        start: The sum so far of the episode that each env was in before the first step, `[N]`.

    Returns:
        Each env's total over the episodes that ended, `[N]`, and the `start` of the next rollout.
    """
    time = jnp.arange(len(values))[:, None]
    last_end = jnp.where(ended & valid, time, -1).max(0)
    closed = jnp.where(valid & (time <= last_end), values, 0.0).sum(0)
    going = jnp.where(valid & (time > last_end), values, 0.0).sum(0)
    return jnp.where(last_end < 0, 0.0, start + closed), jnp.where(last_end < 0, start, 0.0) + going


def lambda_returns(
    reward: Array,
    next_value: Array,
    discount: Array,
    done: Array,
    valid: Array,
    lambda_: Array | float,
    recurrence: Recurrence = recurrence,
) -> Array:
    """Compute lambda returns.

    `G[t] = r[t] + discount[t] * ((1 - lambda) * V(s') + lambda * G[t + 1])`

    Subtracting V(s) gives generalised advantage estimates (Schulman et al. 2016). With the largest
    Q-value in place of V, they are Peng's Q(lambda) targets. All arrays are `[T, N]`.

    Args:
        reward: The reward of each step.
        next_value: The value of each step's true successor, also at the end of an episode.
        discount: Gamma, or 0 in a terminal state. Only a 0 stops the bootstrap.
        done: Where an episode ended, also by a time limit. This cuts the trace.
        valid: Which steps were taken. The trace is also cut after the last of them.
        lambda_: The decay of the trace.
        recurrence: The function that computes the linear recurrence.
    """
    assert reward.shape == next_value.shape == discount.shape == done.shape == valid.shape
    goes_on = ~done & jnp.concatenate([valid[1:], jnp.zeros_like(valid[:1])])
    trace = jnp.where(goes_on, lambda_, 0.0)
    own = reward + discount * (1 - trace) * jnp.where(discount == 0, 0.0, next_value)
    return recurrence(discount * trace, jnp.where(valid, own, 0.0), reverse=True)


def n_step_returns(
    reward: Array, terminated: Array, done: Array, valid: Array, gamma: Array | float, n: int
) -> tuple[Array, Array, Array]:
    """Compute the parts of an n-step target for the first `L` of `L + n - 1` steps.

    A sum has fewer than `n` rewards if its episode or the valid steps end sooner.

    Args:
        reward: The reward of each step, `[L + n - 1, B]` like the other arrays.
        terminated: Where an episode reached a terminal state.
        done: Where an episode ended, also by a time limit.
        valid: Which steps exist.
        gamma: The discount.
        n: The most rewards in one sum.

    Returns:
        Three arrays `[L, B]`: the discounted sum of rewards, the discount of the bootstrap value (0
        after a termination), and the index of the step whose successor gives that value.
    """
    assert reward.shape == terminated.shape == done.shape == valid.shape and reward.ndim == 2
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
