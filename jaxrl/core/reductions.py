"""Masked sums and means, also across the devices that share one member's envs."""

from __future__ import annotations

import dataclasses
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

ENV_AXIS = "env"
Tree = TypeVar("Tree")


def masked_sum(values: Array, valid: Array) -> Array:
    """The sum over the leading axes that `valid` has. What is masked may be anything, NaN too."""
    mask = valid.reshape(valid.shape + (1,) * (values.ndim - valid.ndim))
    return jnp.where(mask, values, 0).sum(tuple(range(valid.ndim)))


def tally(values: Array, valid: Array | bool = True) -> Array:
    """A metric as `[total, count]`, which can be added up before it is divided."""
    valid = jnp.broadcast_to(valid, jnp.shape(values))
    return jnp.stack([masked_sum(jnp.float32(values), valid), valid.sum(dtype=jnp.float32)])


def rounding_variance(mean: Array) -> Array:
    """The variance that float32's rounding alone can give to numbers with this mean."""
    return jnp.square(jnp.finfo(jnp.float32).eps * mean)


@dataclasses.dataclass(frozen=True)
class Shards:
    """The devices over which one member's envs are split. With one, nothing is communicated."""

    count: int = 1

    def index(self) -> Array | int:
        return lax.axis_index(ENV_AXIS) if self.count > 1 else 0

    def sum(self, tree: Tree) -> Tree:
        return lax.psum(tree, ENV_AXIS) if self.count > 1 else tree

    def max(self, tree: Tree) -> Tree:
        return lax.pmax(tree, ENV_AXIS) if self.count > 1 else tree

    def moments(self, values: Array, valid: Array) -> tuple[Array, Array, Array]:
        """The count, mean and variance of the valid values.

        Values that are equal but for rounding have a variance of exactly 0.
        """
        count, total = self.sum((valid.sum(dtype=jnp.float32), masked_sum(values, valid)))
        mean = total / jnp.maximum(count, 1)
        sums = self.sum([masked_sum(x, valid) for x in (values - mean, jnp.square(values - mean))])
        error, variance = (x / jnp.maximum(count, 1) for x in sums)
        # The rounding error of a long sum would pass for a spread, so it is measured and taken out.
        equal = variance - 1.001 * jnp.square(error) <= rounding_variance(mean)
        return count, jnp.where(equal, mean + error, mean), jnp.where(equal, 0.0, variance)
