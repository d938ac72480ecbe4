"""A circular replay buffer, from which runs of one env's consecutive steps can be read."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.rows import RowFormat, merge_axes
from jaxrl.core.types import Rollout
from jaxrl.learn.replay.frames import FrameRing, Frames
from jaxrl.learn.replay.links import Links
from jaxrl.learn.replay.tables import HostMemory, Table, blank, put, take


class Ring(NamedTuple):
    """The contents of a replay buffer."""

    tables: dict[str, Table]  # [capacity, ...]
    cursor: Array  # [1] the slot to write next
    size: Array  # [1] how many slots are filled
    frames: FrameRing | None = None  # the observations that are not in `tables`
    # With too little room for frames: how many of the oldest steps have lost theirs, `[1]`, and
    # the most that ever had.
    lost: Array | None = None
    most_lost: Array | None = None
    links: Links | None = None

    @property
    def held(self) -> Array:
        """How many of the newest steps can be read, `[1]`."""
        return self.size if self.lost is None else self.size - self.lost


class Window(NamedTuple):
    """Sequences from the buffer, `[L, B, ...]`. Each column holds consecutive steps of one env."""

    steps: Rollout  # `valid` is false for a step that the buffer does not hold
    env: Array
    slot: Array  # a step that is not valid gets the slot of a real one
    age: Array  # how many steps were written after this one


@dataclasses.dataclass(frozen=True)
class Replay:
    """The layout of a replay buffer, and pure functions on its contents, a `Ring`.

    Steps are written in time-major order. So without gaps, an env's next step lies `num_envs`
    slots further on.
    """

    capacity: int
    num_envs: int
    format: RowFormat
    frames: Frames | None  # without them, a step's row holds its observation and its successor
    gaps: bool = False  # some streams have fewer steps in a rollout than others
    linked: bool = False  # it has gaps and sequences are read, so it keeps `Links`

    @classmethod
    def of(
        cls, rollout: Rollout, capacity: int, frames: Frames | None = None, gaps: bool = False
    ) -> Replay:
        """Lay out a buffer of `capacity` steps for rollouts shaped like this one, `[T, N, ...]`."""

        def items(rollout: Rollout) -> Any:
            return _items(rollout, frames, frames.init() if frames else None)[0]

        row_format = RowFormat.of(jax.eval_shape(items, rollout), 1)
        return cls(capacity, rollout.valid.shape[1], row_format, frames, gaps)

    def init(self, host: HostMemory | None = None) -> Ring:
        """Return an empty buffer. A `host` takes its frames, or its steps if it has no frames."""
        items = [
            jax.ShapeDtypeStruct((self.capacity, *x.shape), x.dtype) for x in self.format.leaves
        ]
        forms, zero = jax.eval_shape(lambda x: self.format.pack(x), items), jnp.zeros(1, jnp.int32)
        links = Links.blank(self.capacity, self.num_envs) if self.linked else None
        if self.frames is None:
            return Ring(blank(forms, host), zero, zero, links=links)
        lost = zero if self.frames.episodes < self.capacity else None
        return Ring(blank(forms, None), zero, zero, self.frames.init(host), lost, lost, links)

    def write(self, ring: Ring, rollout: Rollout) -> tuple[Ring, Array]:
        """Add a rollout's valid steps. Without `gaps`, they come first in time-major order.

        Returns:
            The new contents, and each step's slot, `[T * N]`. A step that was not written gets a
            slot that is out of range.
        """
        # XLA turns a write of one row into a slice update, which it may repeat on copies of the
        # whole table. So at least two rows are written, and the spare one is dropped.
        count, index = rollout.valid.sum(), jnp.arange(max(rollout.valid.size, 2))
        kept = jnp.pad(rollout.valid.ravel(), (0, len(index) - rollout.valid.size))
        place = jnp.cumsum(kept) - 1 if self.gaps else index
        if len(index) > self.capacity:
            kept &= place >= count - self.capacity
        slots = jnp.where(kept, (ring.cursor + place) % self.capacity, self.capacity + index)
        items, frames = _items(rollout, self.frames, ring.frames)
        rows = self.format.pack(items, ring.tables)
        tables = {name: put(table, slots, rows[name]) for name, table in ring.tables.items()}
        links = ring.links and ring.links.written(rollout.valid, slots)
        after = self.moved_on(ring._replace(tables=tables, frames=frames, links=links), count)
        if ring.lost is not None:
            after = self._with_losses(after, ring.held + count, rollout.valid.size)
        return after, slots[: rollout.valid.size]

    def _with_losses(self, ring: Ring, held: Array, steps: int) -> Ring:
        """Count the oldest of `held` steps whose frames a write of up to `steps` has replaced."""
        assert self.frames is not None and ring.frames is not None and ring.most_lost is not None
        held = jnp.minimum(held, ring.size)
        # A step adds up to two frames, and each of them can cost one step.
        age = held - 1 - jnp.arange(2 * steps)
        *_, numbers = self._rows(ring, (ring.cursor - 1 - age) % self.capacity)
        gone = (age >= 0) & ~self.frames.are_intact(ring.frames, numbers)
        lost = ring.size - jnp.where(gone, age, held).min()
        return ring._replace(lost=lost, most_lost=jnp.maximum(ring.most_lost, lost))

    def lost_slots(self, ring: Ring, steps: int) -> tuple[Array, Array]:
        """The slots that a write of up to `steps` may just have lost, and which of them it has."""
        age = ring.held + jnp.arange(2 * steps)
        return (ring.cursor - 1 - age) % self.capacity, age < ring.size

    def moved_on(self, ring: Ring, count: Array) -> Ring:
        """Return the ring with its cursor and size as they are after `count` more steps."""
        cursor, size = ring.cursor + count, ring.size + count
        return ring._replace(cursor=cursor % self.capacity, size=jnp.minimum(size, self.capacity))

    @staticmethod
    def noise(key: Array, count: int) -> Array:
        """Return the randomness of `count` draws, which needs nothing from the buffer."""
        return jax.random.bits(key, (count,))

    def draw(self, noise: Array, ring: Ring) -> Array:
        """Draw a held step's slot for each entry of `noise`, uniformly and with replacement."""
        drawn = (noise % jnp.maximum(ring.held, 1).astype(jnp.uint32)).astype(jnp.int32)
        if ring.lost is None:
            return drawn
        return (jnp.where(ring.lost > 0, ring.cursor - ring.held, 0) + drawn) % self.capacity

    def _rows(self, ring: Ring, slots: Array) -> Any:
        return self.format.unpack({name: take(x, slots) for name, x in ring.tables.items()})

    def steps(self, ring: Ring, slots: Array) -> tuple[Rollout, Array]:
        """Return the steps in `slots` and the env that took each, with the axes of `slots`."""
        steps, env, numbers = self._rows(ring, slots)
        if self.frames is None or ring.frames is None:
            return steps, env
        obs = self.frames.read(ring.frames, numbers[..., :-1], steps.obs)
        next_obs = self.frames.read(ring.frames, numbers[..., 1:], steps.next_obs)
        return steps._replace(obs=obs, next_obs=next_obs), env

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
        if ring.links:
            own = (ring.cursor - 1 - slots) % self.capacity
            age = ring.links.ages(ring.cursor, own, start, length)
            ahead = own - age
        held = (age >= 0) & (age < ring.held)
        slot = jnp.where(held, (slots + ahead) % self.capacity, slots)
        steps, env = self.steps(ring, slot)
        # If a run stopped after only some envs had stepped and was then extended, the slot
        # `num_envs` further on belongs to another env.
        held &= env == self.steps(ring, slots)[1]
        return Window(steps._replace(valid=held), env, slot, age)


def _items(rollout: Rollout, frames: Frames | None, ring: FrameRing | None) -> tuple[Any, Any]:
    """The rows of a rollout's steps, `[T * N, ...]`, and the ring with their frames added."""
    env, numbers = jnp.broadcast_to(jnp.arange(rollout.valid.shape[1]), rollout.valid.shape), None
    if frames is not None and ring is not None:
        ring, numbers = frames.write(ring, rollout)
        obs, next_obs = frames.without(rollout.obs), frames.without(rollout.next_obs)
        rollout = rollout._replace(obs=obs, next_obs=next_obs)
    return merge_axes((rollout._replace(valid=None), env, numbers)), ring  # type: ignore[arg-type]
