"""A tree of arrays as a few tables, so that one gather or write serves all the small leaves."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.differentiation import is_differentiable

SMALL = 32  # elements; a larger leaf is a table of its own, in its own dtype


def as_words(x: Array) -> Array:
    """Each element as a uint32: its own bits if it has 32, and otherwise its value."""
    wide = x.dtype.itemsize == 4
    return lax.bitcast_convert_type(x, jnp.uint32) if wide else x.astype(jnp.uint32)


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """How one item is laid out. Packing keeps the leading axes, and every bit."""

    tree: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    small: int = SMALL

    @classmethod
    def of(cls, items: Any, leading_axes: int, small: int = SMALL) -> RowFormat:
        """The format of such items. Leaves of up to `small` elements share one table."""
        leaves, tree = jax.tree.flatten(items)
        shapes = tuple(jax.ShapeDtypeStruct(x.shape[leading_axes:], x.dtype) for x in leaves)
        return cls(tree, shapes, small)

    @staticmethod
    def takes(items: Any) -> bool:
        """Whether every leaf is of a type that a word can hold."""
        names = {str(x.dtype) for x in jax.tree.leaves(items)}
        return names <= {"bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float32"}

    def pack(self, items: Any, like: dict[str, Any] | None = None) -> dict[str, Array]:
        """The tables of `items`, laid out as `like` is if they are to be written into it.

        Words have no derivative, so for one the small floats get a table of their own.
        """
        tables, words, floats = {}, [], []
        apart = is_differentiable() if like is None else "floats" in like
        for i, (leaf, x) in enumerate(zip(self.leaves, jax.tree.leaves(items), strict=True)):
            x = x.reshape(*x.shape[: x.ndim - leaf.ndim], leaf.size)
            if leaf.size > self.small:
                tables[str(i)] = x
            elif apart and leaf.dtype == jnp.float32:
                floats.append(x)
            elif leaf.size:
                words.append(as_words(x))
        joined = {"small": words, "floats": floats}
        return tables | {name: jnp.concatenate(xs, -1) for name, xs in joined.items() if xs}

    def unpack(self, tables: dict[str, Array]) -> Any:
        leaves, start, first_float = [], 0, 0
        for i, leaf in enumerate(self.leaves):
            if leaf.size > self.small:
                x = tables[str(i)]
            elif "floats" in tables and leaf.dtype == jnp.float32:
                x = tables["floats"][..., first_float : first_float + leaf.size]
                first_float += leaf.size
            else:
                x, start = tables["small"][..., start : start + leaf.size], start + leaf.size
                wide = leaf.dtype.itemsize == 4
                x = lax.bitcast_convert_type(x, leaf.dtype) if wide else x.astype(leaf.dtype)
            leaves.append(x.reshape((*x.shape[:-1], *leaf.shape)))
        return self.tree.unflatten(leaves)

    def take(self, tables: dict[str, Array], rows: Array) -> Any:
        """The items at `rows`, which must exist."""
        return self.unpack({k: t.at[rows].get(mode="promise_in_bounds") for k, t in tables.items()})


def merge_axes(tree: Any) -> Any:
    """Reshape every array of a tree from `[T, N, ...]` to `[T * N, ...]`."""
    return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:2]), *x.shape[2:]), tree)
