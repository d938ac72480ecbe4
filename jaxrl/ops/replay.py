"""A ring of steps in the order they were collected, sampled in windows of one env's steps."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Rollout
from jaxrl.ops.rows import RowFormat, merge_axes


class Ring(NamedTuple):
    tables: dict[str, Array]  # [capacity, ...]
    cursor: Array  # [1] the slot to write next
    size: Array  # [1] how many slots are filled


class Window(NamedTuple):
    """Consecutive steps of one env in each column, `[L, B, ...]`."""

    steps: Rollout  # valid unless replay does not hold the step
    env: Array
    slot: Array  # where a step is not valid, that of a real one
    age: Array  # how many steps were written after this one


@dataclasses.dataclass(frozen=True)
class Replay:
    """Steps are written time-major, so an env's next step is `num_envs` slots further on."""

    capacity: int
    num_envs: int
    format: RowFormat

    @classmethod
    def of(cls, rollout: Rollout, capacity: int) -> Replay:
        items = jax.eval_shape(_items, rollout)
        return cls(capacity, rollout.valid.shape[1], RowFormat.of(items, 1))

    def init(self) -> Ring:
        blank = [jnp.zeros((self.capacity, *x.shape), x.dtype) for x in self.format.leaves]
        return Ring(self.format.pack(blank), jnp.zeros(1, jnp.int32), jnp.zeros(1, jnp.int32))

    def write(self, ring: Ring, rollout: Rollout) -> tuple[Ring, Array]:
        """Add the valid steps, which come first in time-major order.

        Also returns each step's slot; that of a step which was not written is out of range.
        """
        # XLA makes a lone row's write a slice update, and may repeat that on copies of the table.
        # So it is given twice, and dropped once.
        count, index = rollout.valid.sum(), jnp.arange(max(rollout.valid.size, 2))
        kept = (index < count) & (index >= count - self.capacity)
        slots = jnp.where(kept, (ring.cursor + index) % self.capacity, self.capacity + index)
        rows = self.format.pack(_items(rollout))
        tables = {
            name: table.at[slots].set(rows[name], mode="drop", unique_indices=True)
            for name, table in ring.tables.items()
        }
        size = jnp.minimum(ring.size + count, self.capacity)
        cursor = (ring.cursor + count) % self.capacity
        return Ring(tables, cursor, size), slots[: rollout.valid.size]

    def draw(self, key: Array, ring: Ring, count: int) -> Array:
        """Filled slots, uniformly and with replacement."""
        size = jnp.maximum(ring.size, 1).astype(jnp.uint32)
        return (jax.random.bits(key, (count,)) % size).astype(jnp.int32)

    def steps(self, ring: Ring, slots: Array) -> tuple[Rollout, Array]:
        """The steps in `slots`, and the env of each."""
        steps, env = self.format.take(ring.tables, slots)
        return steps, env

    def window(self, ring: Ring, slots: Array, start: int, length: int) -> Window:
        """`length` steps of each slot's env, from `start` steps after the slot."""
        ahead = (start + jnp.arange(length))[:, None] * self.num_envs
        age = (ring.cursor - 1 - slots) % self.capacity - ahead
        held = (age >= 0) & (age < ring.size)
        slot = jnp.where(held, (slots + ahead) % self.capacity, slots)
        steps, env = self.steps(ring, slot)
        if (start, length) != (0, 1):
            # A budget that ended within a row of envs shifts what an extended run writes next.
            held &= env == self.steps(ring, slots)[1]
        return Window(steps._replace(valid=held), env, slot, age)


def _items(rollout: Rollout) -> Any:
    env = jnp.broadcast_to(jnp.arange(rollout.valid.shape[1]), rollout.valid.shape)
    return merge_axes((rollout._replace(valid=None), env))  # type: ignore[arg-type]
