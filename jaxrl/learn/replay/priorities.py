"""Proportional prioritised sampling (Schaul et al. 2016) from a shallow sum tree."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.distributions import pick

_FAN = 32


class Priorities(NamedTuple):
    """A sum tree over the slots of a replay buffer, in which each node has `_FAN` children.

    Attributes:
        levels: Arrays `[nodes, _FAN]`. The first holds the slots' priorities, and each later one
            holds the row sums of the one before.
        largest: The largest priority that was ever set, `[1]`. A new transition starts with it.
    """

    levels: tuple[Array, ...]
    largest: Array


def init(capacity: int) -> Priorities:
    """Return a tree for `capacity` slots, whose priorities are all 0."""
    nodes = [-(-capacity // _FAN)]
    while nodes[-1] > 1:
        nodes.append(-(-nodes[-1] // _FAN))
    return Priorities(tuple(jnp.zeros((count, _FAN)) for count in nodes), jnp.ones(1))


def update(tree: Priorities, slots: Array, values: Array, valid: Array) -> Priorities:
    """Set the priorities of `slots` to `values` where `valid` is true. All three are `[B]`.

    A slot that comes more than once takes the largest of its values. Each sum above the slots is
    computed again from its children, so that no rounding error builds up.
    """
    largest = jnp.maximum(tree.largest, jnp.where(valid, values, 0).max())
    levels: list[Array] = []
    for level in tree.levels:
        node = jnp.where(valid, slots // _FAN, len(level))
        at = node, slots % _FAN
        new = level.at[at].set(values, mode="drop")
        # Any one of unequal values may win that write. Those of the levels above are equal.
        levels.append(new if levels or values.size == 1 else new.at[at].max(values, mode="drop"))
        slots, values = node, levels[-1].at[node].get(mode="clip").sum(-1)
    return Priorities(tuple(levels), largest)


def noise(key: Array, tree: Priorities, count: int) -> Array:
    """Return the randomness of `count` draws, `[levels, count]`. It needs only the tree's shape."""
    return jax.random.uniform(key, (len(tree.levels), count))


def draw(noise: Array, tree: Priorities) -> tuple[Array, Array]:
    """Draw `count` slots with replacement, in proportion to their priority.

    Returns:
        The slots `[count]`, and the probability of drawing each.
    """
    slots = jnp.zeros(noise.shape[1], jnp.int32)
    for level, position in zip(reversed(tree.levels), noise[..., None], strict=True):
        children = level[slots]
        ends = jnp.cumsum(children, -1)
        # Whatever the rounding, a child with priority 0 is never taken.
        begun = (ends - children <= position * ends[:, -1:]) & (children > 0)
        first = (children > 0).argmax(-1, keepdims=True)
        child = jnp.where(begun, jnp.arange(_FAN), first).max(-1)
        slots = slots * _FAN + child
    return slots, pick(children, child) / jnp.maximum(tree.levels[-1].sum(), 1e-30)


def importance(probability: Array, beta: Array | float) -> Array:
    """Return the importance weights `probability ** -beta`, which undo the bias of the draw.

    The caller divides them by their largest.
    """
    return jnp.where(probability > 0, probability**-beta, 0.0)
