"""Losses per sample. The caller masks and averages them."""

from __future__ import annotations

import chex
import jax.numpy as jnp
from jax import Array


def clipped_surrogate(ratio: Array, advantage: Array, clip_range: Array | float) -> Array:
    """PPO's policy loss (Schulman et al. 2017, equation 7, negated)."""
    chex.assert_equal_shape([ratio, advantage])
    return -jnp.minimum(
        ratio * advantage, jnp.clip(ratio, 1 - clip_range, 1 + clip_range) * advantage
    )


def squared(prediction: Array, target: Array) -> Array:
    chex.assert_equal_shape([prediction, target])
    return jnp.square(prediction - target)


def clipped_squared(value: Array, old: Array, target: Array, clip_range: Array | float) -> Array:
    """The larger of the squared errors of `value` and of `value` kept near `old`."""
    near = old + jnp.clip(value - old, -clip_range, clip_range)
    return jnp.maximum(squared(value, target), squared(near, target))


def huber(prediction: Array, target: Array) -> Array:
    chex.assert_equal_shape([prediction, target])
    error = jnp.abs(prediction - target)
    return jnp.where(error < 1, 0.5 * jnp.square(error), error - 0.5)
