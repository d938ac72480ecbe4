"""Running means and variances."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxrl.core.reductions import Shards
from jaxrl.core.types import Moments

CLIP = 10.0


def init_moments(shape: tuple[int, ...]) -> Moments:
    return Moments(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))


def update_moments(old: Moments, values: Array, valid: Array, shards: Shards) -> Moments:
    """Merge in the valid values (Chan et al. 1979)."""
    count, mean, variance = shards.moments(values, valid)
    share = count / jnp.maximum(old.samples + count, 1)
    shift = mean - old.mean
    variance = (
        (1 - share) * old.variance + share * variance + share * (1 - share) * jnp.square(shift)
    )
    return Moments(old.samples + count, old.mean + share * shift, variance)


def deviation(moments: Moments) -> Array:
    return jnp.sqrt(moments.variance + 1e-8)


def standardize(moments: Moments, values: Array) -> Array:
    return jnp.clip((values - moments.mean) / deviation(moments), -CLIP, CLIP)
