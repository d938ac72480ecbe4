"""The observations of a replay buffer, each held once, and each frame of a stack once.

A step adds one frame: the newest of its successor. The first step of an episode adds its own
observation too. So the true final observation is held like any other, and a buffer needs a frame
for each step and one for each episode. A step keeps the numbers of its frames.

Episodes can be shorter than the buffer has room for. The oldest steps then lose their frames before
their turn, and are no longer drawn.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.core.rows import SMALL
from jaxrl.core.spaces import EnvSpec
from jaxrl.core.types import Rollout
from jaxrl.learn.replay.tables import HostMemory, Table, blank, put, take


class FrameRing(NamedTuple):
    """The contents of a `Frames`."""

    tables: dict[str, Table]  # [capacity, elements] for each entry of the observation
    cursor: Array  # [1] the number of the next frame
    current: Array  # [N, stack] the frames of each env's observation, counted from the cursor


class FrameEntry(NamedTuple):
    """One array of an observation."""

    frame: jax.ShapeDtypeStruct
    stacked: bool


def entries_of(spec: EnvSpec) -> dict[str, FrameEntry]:
    """The entries that are held as frames, by their place among the observation's leaves.

    One of a few numbers is left out, as finding its frame would cost more than a second copy does.
    """
    pairs = zip(*map(jax.tree.leaves, (spec.observation, spec.stacked)), strict=True)
    return {
        str(i): FrameEntry(jax.ShapeDtypeStruct(space.shape[stacked:], space.dtype), stacked)
        for i, (space, stacked) in enumerate(pairs)
        if stacked or np.prod(space.shape) > SMALL
    }


@dataclasses.dataclass(frozen=True)
class Frames:
    """The layout of a buffer's frames, and pure functions on their contents, a `FrameRing`.

    Frames are numbered in the order in which they were written, and a number wraps at `period`.
    """

    entries: dict[str, FrameEntry]
    stack: int
    num_envs: int
    steps: int  # the capacity of the buffer
    episodes: int  # how many may begin within that many steps, with no step lost

    @property
    def capacity(self) -> int:
        """The frames that are held."""
        return self.steps + self.episodes + self._margin

    @property
    def _margin(self) -> int:
        """How far a step's oldest frame lies before its newest, at most.

        Each env adds up to two frames in a step. This allows for one step that an env has missed.
        """
        return 2 * self.num_envs * (self.stack + 1)

    @property
    def period(self) -> int:
        """A multiple of the capacity, so that a frame's number also gives its row."""
        return self.capacity * max(2, 2**30 // self.capacity)

    def init(self, host: HostMemory | None = None) -> FrameRing:
        """Return the contents before any step, with the frames on the `host` if one is given."""
        forms = {
            name: jax.ShapeDtypeStruct((self.capacity, frame.size), frame.dtype)
            for name, (frame, _) in self.entries.items()
        }
        current = jnp.zeros((self.num_envs, self.stack), jnp.int32)
        return FrameRing(blank(forms, host), jnp.zeros(1, jnp.int32), current)

    @staticmethod
    def added(valid: Array, first: Array) -> Array:
        """Whether each step adds its own observation, and whether its successor: `[2, ...]`."""
        return jnp.stack([valid & first, valid])

    def write(self, ring: FrameRing, rollout: Rollout) -> tuple[FrameRing, Array]:
        """Add the frames of a rollout's valid steps.

        Returns:
            The new contents, and the numbers of each step's frames, `[T, N, stack + 1]`. The first
            `stack` of them are its observation, and the last `stack` its successor.
        """
        valid, length = rollout.valid, len(rollout.valid)
        added = self.added(valid, rollout.first)
        # Until the end, frames are counted from the cursor.
        ends = jnp.cumsum(added.sum(0).ravel()).reshape(valid.shape)
        total, new = ends[-1, -1], jnp.stack([ends - 2, ends - 1])

        written = added & (new >= total - self.capacity)
        nowhere = self.capacity + jnp.arange(new.size).reshape(new.shape)
        rows = jnp.where(written, (ring.cursor + new) % self.capacity, nowhere).ravel()
        pairs = _named(rollout.obs), _named(rollout.next_obs)
        tables = {}
        for name, table in ring.tables.items():
            both = [x[name][:, :, -1] if self.entries[name].stacked else x[name] for x in pairs]
            tables[name] = put(table, rows, jnp.stack(both).reshape(len(rows), -1))

        # Numbers only grow, so the maximum repeats an episode's first frame in place of older ones.
        start = lax.cummax(jnp.where(added[0], new[0], -self.capacity))
        history = jnp.concatenate([ring.current.T, new[1]])
        numbers = jnp.stack([history[i : i + length] for i in range(self.stack + 1)], -1)
        numbers = jnp.maximum(numbers, start[..., None])
        last = jnp.where(valid[..., None], numbers[..., 1:], -self.capacity).max(0)
        current = jnp.where(valid[0, :, None], last, ring.current) - total
        cursor = (ring.cursor + total) % self.period
        return FrameRing(tables, cursor, current), (ring.cursor + numbers) % self.period

    def are_intact(self, ring: FrameRing, numbers: Array) -> Array:
        """Whether all frames are still held of the steps with these `numbers` `[..., stack + 1]`.

        A step is given up while its older frames are still within the margin, so that steps are
        lost in the order in which they were written.
        """
        age = (ring.cursor - numbers) % self.period
        return (age[..., -1] <= self.steps + self.episodes) & (age[..., 0] <= self.capacity)

    def without(self, obs: Any) -> Any:
        """An observation with None in place of each entry that is held as frames."""
        kept = [None if name in self.entries else x for name, x in _named(obs).items()]
        return jax.tree.unflatten(jax.tree.structure(obs), kept)

    def read(self, ring: FrameRing, numbers: Array, others: Any) -> Any:
        """Whole observations, from their `numbers` `[..., stack]` and what `without` kept."""
        leaves, tree = jax.tree.flatten(others, is_leaf=lambda x: x is None)
        for name, (frame, stacked) in self.entries.items():
            rows = (numbers if stacked else numbers[..., -1]) % self.capacity
            leaves[int(name)] = take(ring.tables[name], rows).reshape(*rows.shape, *frame.shape)
        return jax.tree.unflatten(tree, leaves)


def _named(obs: Any) -> dict[str, Any]:
    return {str(i): x for i, x in enumerate(jax.tree.leaves(obs))}
