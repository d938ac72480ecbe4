"""Running means and variances, for normalising observations and rewards."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxrl.core.reductions import Shards
from jaxrl.core.types import Moments

CLIP = 10.0


def init_moments(shape: tuple[int, ...]) -> Moments:
    """Return the statistics before any sample: a mean of 0 and a variance of 1."""
    return Moments(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))


def update_moments(old: Moments, values: Array, valid: Array, shards: Shards) -> Moments:
    """Merge a batch into the running statistics (Chan et al. 1979).

    Args:
        old: The statistics so far.
        values: The new samples. Their leading axes are those of `valid`.
        valid: Which samples count.
        shards: The devices over which the batch is split.
    """
    count, mean, variance = shards.moments(values, valid)
    share = count / jnp.maximum(old.samples + count, 1)
    shift = mean - old.mean
    variance = (
        (1 - share) * old.variance + share * variance + share * (1 - share) * jnp.square(shift)
    )
    return Moments(old.samples + count, old.mean + share * shift, variance)


def deviation(moments: Moments) -> Array:
    """Return the standard deviation, which is never 0."""
    return jnp.sqrt(moments.variance + 1e-8)


def standardize(moments: Moments, values: Array) -> Array:
    """Subtract the mean, divide by the standard deviation, and clip to `[-CLIP, CLIP]`."""
    return jnp.clip((values - moments.mean) / deviation(moments), -CLIP, CLIP)
