"""Counts beyond int32: two words `[..., 2]` on the device, Python integers on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

WORD = 2**24  # the low word is exact in float32, which schedules rely on


class Counts(NamedTuple):
    """A member's counts, of two words each."""

    env_steps: Any
    episodes: Any
    gradient_steps: Any
    samples_trained: Any
    target_updates: Any


def from_int(value: int) -> np.ndarray:
    return np.array(divmod(value, WORD), np.int32)


def to_int(count: Any) -> np.ndarray:
    words = np.asarray(count, np.int64)
    return words[..., 0] * WORD + words[..., 1]


def add(count: Array, amount: Array) -> Array:
    """`amount` is any int32 that is not negative."""
    low = count[..., 1] + (amount & (WORD - 1))
    return jnp.stack([count[..., 0] + (amount >> 24) + (low >> 24), low & (WORD - 1)], -1)


def remaining(count: Array, limit: Array) -> Array:
    """`limit - count` as an int32: 0 once the limit is reached, and exact up to 2^30."""
    high = jnp.clip(limit[..., 0] - count[..., 0], -1, 2**30 // WORD + 1)
    return jnp.maximum(high * WORD + limit[..., 1] - count[..., 1], 0)
