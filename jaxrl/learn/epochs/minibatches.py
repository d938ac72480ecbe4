"""Splitting a rollout into minibatches of sequences, so that each valid step is used once."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Indices(NamedTuple):
    """Where each sample of an epoch's `M` minibatches lies in the rollout, as `[M, L, B]` arrays.

    Padding has `valid` false. It points at real steps, so that it cannot bring in a NaN.
    """

    time: Array
    env: Array
    valid: Array


@dataclasses.dataclass(frozen=True)
class Split:
    """How an epoch divides a rollout into minibatches.

    Each env's steps are cut into windows of consecutive steps. Either `size` or `count` is set.

    Attributes:
        length: The steps in a window, `L`.
        size: The windows in each minibatch. The last minibatch may have fewer.
        count: The number of minibatches, over which the windows are spread evenly.
        shuffle: Whether the windows come in random order.
        together: The players of a team that is learnt from as a whole. Their streams stand in a
            row, and stay so in a minibatch. A window then counts once for all of them.
        in_turn: The players of a team that take turns, and so leave most of their streams empty.
    """

    length: int
    size: int | None
    count: int | None
    shuffle: bool
    together: int = 1
    in_turn: int = 1

    def by_window(self, valid: Array) -> Array:
        """Return `valid` `[T, N]` with one column for each team that stays `together`."""
        if self.together == 1:
            return valid
        anyone = valid.reshape(len(valid), -1, self.together).any(-1)
        return lax.cummax(jnp.int32(anyone), reverse=True) > 0

    def most(self, steps: int, columns: int) -> int:
        """Return how many windows can be valid in a rollout of this shape."""
        windows, players = columns * -(-steps // self.length), self.in_turn
        # Each player may add a decision from the last rollout, and end on a part of a window.
        shared = -(-(steps + players) // self.length) + players * (self.length > 1)
        return min(windows, columns // players * shared)

    def shape(self, windows: int) -> tuple[int, int]:
        """Return the largest `(M, B)` that a rollout of that many windows can need."""
        if self.size:
            return -(-windows // self.size), min(self.size, windows)
        assert self.count
        return min(self.count, windows), -(-windows // self.count)

    def filled(self, windows: Array) -> Array:
        """Return how many minibatches that many valid windows fill, at least in part."""
        return -(-windows // self.size) if self.size else windows.clip(max=self.count)

    def spans(self, windows: Any, minibatch: Any) -> tuple[Any, Any]:
        """Return where a minibatch starts among the `windows` valid ones, and how many it has."""
        if self.size:
            return minibatch * self.size, (windows - minibatch * self.size).clip(0, self.size)
        each, longer = windows // self.count, windows % self.count
        return minibatch * each + minibatch.clip(0, longer), each + (minibatch < longer)

    def epoch(self, key: Array, valid: Array) -> Indices:
        """Lay out the minibatches of one epoch.

        Args:
            key: The random key that shuffles the windows.
            valid: Which steps were taken, `[T, N]`. In each env, the valid steps come first,
                unless it is one of a team that stays `together`.
        """
        time, env, real = self._windows(key, self.by_window(valid))
        if self.together == 1:
            return Indices(time, env, real)
        time, env, real = (jnp.repeat(x, self.together, -1) for x in (time, env, real))
        env = env * self.together + jnp.arange(env.shape[-1]) % self.together
        return Indices(time, env, real & valid[time, env])

    def _windows(self, key: Array, valid: Array) -> Indices:
        starts_valid = valid[:: self.length].T  # windows are numbered env by env
        per_env = starts_valid.shape[1]
        order = _valid_first(key if self.shuffle else None, starts_valid.ravel())
        count, width = self.shape(self.most(*valid.shape))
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
    """Return the indices of `valid` with the true ones first, shuffled if there is a key."""
    index = jnp.arange(valid.size, dtype=jnp.uint32)
    rank = jnp.zeros_like(index) if key is None else jax.random.bits(key, valid.shape) >> 1
    rank |= (~valid).astype(jnp.uint32) << 31
    if valid.size > 2**13:
        return lax.sort((rank, index), num_keys=1)[1].astype(jnp.int32)
    # Sorting one array is several times faster, and 18 or more random bits are left for the order.
    low = jnp.uint32(2 ** (valid.size - 1).bit_length() - 1)
    return (lax.sort(rank & ~low | index, is_stable=False) & low).astype(jnp.int32)
