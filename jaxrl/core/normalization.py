"""Running means and variances, for normalising observations and rewards."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxrl.core.reductions import Shards, masked_sum, rounding_variance
from jaxrl.core.types import Moments

CLIP, LARGEST_RETURN = 10.0, 3.0
# Stands for the variance of an input that has never varied, and so makes that input 0.
UNVARIED = 2.0**120
_LEAST_VARIANCE = 1e-15  # an input with less is under a thousandth of unit scale once standardised
_LARGEST_REWARD = 4.0  # in the mean over a rollout, once normalised


def init_moments(shape: tuple[int, ...], counted_apart: bool = False) -> Moments:
    """Return the statistics before any sample: a mean of 0 and a variance of 1."""
    return Moments(jnp.zeros(shape if counted_apart else ()), jnp.zeros(shape), jnp.ones(shape))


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


def update_inputs(old: Moments, values: Array, valid: Array, shards: Shards) -> Moments:
    """`update_moments` for a network's inputs, with `UNVARIED` for each that has had one value.

    The network has learnt nothing about such an input. Divided by a deviation of almost 0, its
    slightest change would decide the action.
    """
    known = old._replace(variance=jnp.where(old.variance == UNVARIED, 0.0, old.variance))
    new = update_moments(known, values, valid, shards)
    unvaried = new.variance <= rounding_variance(new.mean) + _LEAST_VARIANCE
    return new._replace(variance=jnp.where(unvaried, UNVARIED, new.variance))


def with_room_for(returns: Moments, reward: Array, valid: Array, shards: Shards) -> Moments:
    """The statistics of the returns, widened if ordinary rewards would be clipped once divided.

    That happens if the returns hardly vary, as when each episode is one step that pays about 100.
    """
    size, count = shards.sum((masked_sum(jnp.abs(reward), valid), valid.sum(dtype=jnp.float32)))
    least = size / jnp.maximum(count, 1) / _LARGEST_REWARD
    return returns._replace(variance=jnp.maximum(returns.variance, jnp.square(least)))


def with_largest(old: Moments, returns: Array, valid: Array, shards: Shards) -> Moments:
    """Return statistics that scale the largest of all `returns` so far to `LARGEST_RETURN`."""
    largest = shards.max(jnp.where(valid, jnp.abs(returns), 0).max())
    variance = jnp.maximum(jnp.square(largest / LARGEST_RETURN), old.variance * (old.samples > 0))
    seen = old.samples + (largest > 0)  # until a reward has come, there is nothing to go by
    return Moments(seen, old.mean, jnp.where(seen > 0, variance, old.variance))


def scaled_reward(returns: Moments, reward: Array) -> Array:
    return (reward / deviation(returns)).clip(-CLIP, CLIP)


def deviation(moments: Moments) -> Array:
    """Return the standard deviation, which is never 0."""
    return jnp.sqrt(moments.variance + 1e-8)


def standardize(moments: Moments, values: Array) -> Array:
    """Subtract the mean, divide by the standard deviation, and clip to `[-CLIP, CLIP]`."""
    return jnp.clip((values - moments.mean) / deviation(moments), -CLIP, CLIP)
