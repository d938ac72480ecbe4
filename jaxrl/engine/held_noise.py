"""Exploration noise that stays the same for some steps, so that a policy strays further."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.learn.controllers import Player


def held_noise(
    player: Player, key: Array, start: Array, shape: tuple[int, int], most: int
) -> Array:
    """Return the noise `[T, N, ...]` of each env's steps from the number `start` on.

    An env's time is cut into spans of `most` steps. Within each, the noise is renewed every so many
    steps, a number from 1 to `most` that is drawn log-uniformly. All follows from the run's `key`
    and the step's number, so nothing is kept between iterations.
    """

    def one(step: Array, env: Array) -> Array:
        span = jax.random.fold_in(jax.random.fold_in(key, env), step // most)
        length = jnp.uint32((most + 1) ** jax.random.uniform(jax.random.fold_in(span, most)))
        return player.noise(jax.random.fold_in(span, step % most // length.clip(1, most)), (1,))[0]

    steps = start + jnp.arange(shape[0], dtype=jnp.uint32)
    return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(steps, jnp.arange(shape[1]))
