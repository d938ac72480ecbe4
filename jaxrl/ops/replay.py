"""A circular replay buffer, from which runs of one env's consecutive steps can be read."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Rollout
from jaxrl.ops.rows import RowFormat, merge_axes


class Ring(NamedTuple):
    """The contents of a replay buffer."""

    tables: dict[str, Array]  # [capacity, ...]
    cursor: Array  # [1] the slot to write next
    size: Array  # [1] how many slots are filled


class Window(NamedTuple):
    """Sequences from the buffer, `[L, B, ...]`. Each column holds consecutive steps of one env."""

    steps: Rollout  # `valid` is false for a step that the buffer does not hold
    env: Array
    slot: Array  # a step that is not valid gets the slot of a real one
    age: Array  # how many steps were written after this one


@dataclasses.dataclass(frozen=True)
class Replay:
    """The layout of a replay buffer, and pure functions on its contents, a `Ring`.

    Steps are written in time-major order, so an env's next step lies `num_envs` slots further on.
    """

    capacity: int
    num_envs: int
    format: RowFormat

    @classmethod
    def of(cls, rollout: Rollout, capacity: int) -> Replay:
        """Lay out a buffer of `capacity` steps for rollouts shaped like this one, `[T, N, ...]`."""
        items = jax.eval_shape(_items, rollout)
        return cls(capacity, rollout.valid.shape[1], RowFormat.of(items, 1))

    def init(self) -> Ring:
        """Return an empty buffer."""
        blank = [jnp.zeros((self.capacity, *x.shape), x.dtype) for x in self.format.leaves]
        return Ring(self.format.pack(blank), jnp.zeros(1, jnp.int32), jnp.zeros(1, jnp.int32))

    def write(self, ring: Ring, rollout: Rollout) -> tuple[Ring, Array]:
        """Add a rollout's valid steps, which must come first in time-major order.

        Returns:
            The new contents, and each step's slot, `[T * N]`. A step that was not written gets a
            slot that is out of range.
        """
        # XLA turns a write of one row into a slice update, which it may repeat on copies of the
        # whole table. So at least two rows are written, and the spare one is dropped.
        count, index = rollout.valid.sum(), jnp.arange(max(rollout.valid.size, 2))
        kept = jnp.pad(rollout.valid.ravel(), (0, len(index) - rollout.valid.size))
        if len(index) > self.capacity:
            kept &= index >= count - self.capacity
        slots = jnp.where(kept, (ring.cursor + index) % self.capacity, self.capacity + index)
        rows = self.format.pack(_items(rollout), ring.tables)
        tables = {
            name: table.at[slots].set(rows[name], mode="drop", unique_indices=True)
            for name, table in ring.tables.items()
        }
        return self.moved_on(ring._replace(tables=tables), count), slots[: rollout.valid.size]

    def moved_on(self, ring: Ring, count: Array) -> Ring:
        """Return the ring with its cursor and size as they are after `count` more steps."""
        cursor, size = ring.cursor + count, ring.size + count
        return ring._replace(cursor=cursor % self.capacity, size=jnp.minimum(size, self.capacity))

    @staticmethod
    def noise(key: Array, count: int) -> Array:
        """Return the randomness of `count` draws, which needs nothing from the buffer."""
        return jax.random.bits(key, (count,))

    def draw(self, noise: Array, ring: Ring) -> Array:
        """Draw a filled slot for each entry of `noise`, uniformly and with replacement."""
        return (noise % jnp.maximum(ring.size, 1).astype(jnp.uint32)).astype(jnp.int32)

    def steps(self, ring: Ring, slots: Array) -> tuple[Rollout, Array]:
        """Return the steps in `slots` and the env that took each, with the axes of `slots`."""
        steps, env = self.format.take(ring.tables, slots)
        return steps, env

    def window(self, ring: Ring, slots: Array, start: int, length: int) -> Window:
        """Read a sequence of one env's steps around each slot.

        Args:
            ring: The buffer's contents.
            slots: The step that each sequence is placed by, `[B]`. The buffer must hold them.
            start: How many of that env's steps later the sequence begins. It may be negative.
            length: The steps in a sequence, `L`.
        """
        ahead = (start + jnp.arange(length))[:, None] * self.num_envs
        age = (ring.cursor - 1 - slots) % self.capacity - ahead
        if (start, length) == (0, 1):
            steps, env = self.steps(ring, slots[None])
            return Window(steps._replace(valid=jnp.ones(age.shape, bool)), env, slots[None], age)
        held = (age >= 0) & (age < ring.size)
        slot = jnp.where(held, (slots + ahead) % self.capacity, slots)
        steps, env = self.steps(ring, slot)
        # If a run stopped after only some envs had stepped and was then extended, the slot
        # `num_envs` further on belongs to another env.
        held &= env == self.steps(ring, slots)[1]
        return Window(steps._replace(valid=held), env, slot, age)


def _items(rollout: Rollout) -> Any:
    env = jnp.broadcast_to(jnp.arange(rollout.valid.shape[1]), rollout.valid.shape)
    return merge_axes((rollout._replace(valid=None), env))  # type: ignore[arg-type]
