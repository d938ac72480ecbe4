"""Splitting a rollout into minibatches of windows, so that each valid step is used once."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Indices(NamedTuple):
    """An epoch's minibatches, `[M, L, B]`. Padding points at real steps."""

    time: Array
    env: Array
    valid: Array


@dataclasses.dataclass(frozen=True)
class Split:
    """Windows of `length` steps, `size` to a minibatch, or spread evenly over `count` of them."""

    length: int
    size: int | None
    count: int | None
    shuffle: bool

    def shape(self, windows: int) -> tuple[int, int]:
        """The most minibatches, and the most windows in one, for that many windows."""
        if self.size:
            return -(-windows // self.size), min(self.size, windows)
        assert self.count
        return min(self.count, windows), -(-windows // self.count)

    def spans(self, windows: Any, minibatch: Any) -> tuple[Any, Any]:
        """Where a minibatch starts among the valid windows, and how many it has."""
        if self.size:
            return minibatch * self.size, (windows - minibatch * self.size).clip(0, self.size)
        each, longer = windows // self.count, windows % self.count
        return minibatch * each + minibatch.clip(0, longer), each + (minibatch < longer)

    def epoch(self, key: Array, valid: Array) -> Indices:
        """`valid` is `[T, N]`, and true for the first steps of each env."""
        starts_valid = valid[:: self.length].T  # windows are numbered env by env
        per_env = starts_valid.shape[1]
        order = _valid_first(key if self.shuffle else None, starts_valid.ravel())
        count, width = self.shape(order.size)
        start, size = self.spans(starts_valid.sum(), jnp.arange(count)[:, None])
        real = jnp.arange(width) < size
        window = order.at[jnp.where(real, start + jnp.arange(width), 0)].get(
            mode="promise_in_bounds"
        )
        env, position = lax.div(window, per_env)[:, None], lax.rem(window, per_env)[:, None]
        if self.length == 1:
            return Indices(position, env, real[:, None])
        time = position * self.length + jnp.arange(self.length)[:, None]
        last = jnp.maximum(valid.sum(0) - 1, 0)[env]
        env = jnp.broadcast_to(env, time.shape)
        return Indices(jnp.minimum(time, last), env, real[:, None] & (time <= last))


def _valid_first(key: Array | None, valid: Array) -> Array:
    """The indices of `valid`, the true ones first, in random order if there is a key."""
    index = jnp.arange(valid.size, dtype=jnp.uint32)
    rank = jnp.zeros_like(index) if key is None else jax.random.bits(key, valid.shape) >> 1
    rank |= (~valid).astype(jnp.uint32) << 31
    if valid.size > 2**13:
        return lax.sort((rank, index), num_keys=1)[1].astype(jnp.int32)
    # Sorting one array is several times faster, and 18 or more random bits are left for the order.
    low = jnp.uint32(2 ** (valid.size - 1).bit_length() - 1)
    return (lax.sort(rank & ~low | index, is_stable=False) & low).astype(jnp.int32)
