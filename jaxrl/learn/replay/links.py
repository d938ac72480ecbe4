"""Finding a stream's neighbouring steps in a buffer to which streams do not write in lockstep."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Links(NamedTuple):
    """Distances in slots between the steps of one stream. 0 means that there is no such step."""

    earlier: Array  # [capacity] to the step before
    later: Array  # [capacity] to the step after
    idle: Array  # [N] the age of each stream's newest step, or the capacity if it is not held

    @classmethod
    def blank(cls, capacity: int, streams: int) -> Links:
        none = jnp.zeros(capacity, jnp.int32)
        return cls(none, none, jnp.full(streams, capacity, jnp.int32))

    def written(self, valid: Array, slots: Array) -> Links:
        """Link a rollout's steps `[T, N]`, of which each stream's valid ones come first.

        `slots` are those of its steps in time-major order, and out of range for any not written.
        """
        capacity, count = len(self.earlier), valid.sum()
        place = jnp.cumsum(valid.ravel()).reshape(valid.shape) - 1
        before = jnp.concatenate([-1 - self.idle[None], place[:-1]])
        distance = jnp.where(valid & (count - 1 - before < capacity), place - before, 0).ravel()
        distance = jnp.pad(distance, (0, len(slots) - len(distance)))
        back = jnp.where(distance > 0, (slots - distance) % capacity, capacity)
        newest = jnp.where(valid, place, before[:1]).max(0)
        return Links(
            self.earlier.at[slots].set(distance, mode="drop"),
            self.later.at[slots].set(0, mode="drop").at[back].set(distance, mode="drop"),
            jnp.minimum(count - 1 - newest, capacity),
        )

    def ages(self, cursor: Array, age: Array, start: int, length: int) -> Array:
        """Return the ages `[length, B]` of a run of steps, with -1 where there is none.

        It begins `start` of a stream's steps after those of this `age` `[B]`.
        """

        def walk(distances: Array, sign: int, hops: int) -> Array:
            def hop(age: Array, _: None) -> tuple[Array, Array]:
                distance = distances[(cursor - 1 - age) % len(distances)]
                goes_on = (age >= 0) & (age < len(distances)) & (distance > 0)
                age = jnp.where(goes_on, age + sign * distance, -1)
                return age, age

            return lax.scan(hop, age, None, max(hops, 0))[1]

        back, ahead = walk(self.earlier, 1, -start), walk(self.later, -1, start + length - 1)
        return jnp.concatenate([back[::-1], age[None], ahead])[max(start, 0) :][:length]
