"""A learning rate that is steered by a logged value, as RSL-RL steers PPO's by the KL."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Settings

METRIC = "steered_learning_rate"
_FACTOR = 1.5  # of one change
_LOWEST, _HIGHEST = 1e-5, 1e-2  # no change takes the rate beyond these


class Steering(NamedTuple):
    """Steers the learning rate by a factor on the config's, which starts at 1."""

    goal: str  # a traced key
    term: str  # the logged value that should stay near it

    def next_factor(self, factor: Array, total: Array, count: Array, settings: Settings) -> Array:
        """The factor after a minibatch of `count` samples, over which the term adds to `total`."""
        value, goal = total / jnp.maximum(count, 1), settings[self.goal]
        rate = jnp.maximum(factor * settings["learning_rate"], 1e-30)
        fall = jnp.clip(_LOWEST / rate, 1 / _FACTOR, 1)
        rise = jnp.clip(_HIGHEST / rate, 1, _FACTOR)
        change = jnp.where(value > 2 * goal, fall, jnp.where(value < goal / 2, rise, 1))
        # A rate of 0 moves nothing, and so says nothing about what the factor should be.
        return jnp.where((count > 0) & (settings["learning_rate"] > 0), factor * change, factor)
