"""Packing many arrays into few. Each array passed to XLA costs more than a small env's step."""

from __future__ import annotations

import dataclasses
import io
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.core.rows import RowFormat


@dataclasses.dataclass(frozen=True, eq=False)
class ByteFormat:
    """A tree of NumPy arrays as one run of bytes, which the host writes and the device reads."""

    tree: Any
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...]
    size: int

    @classmethod
    def of(cls, item: Any) -> ByteFormat:
        """The format of items that have the shapes and dtypes of this one."""
        leaves, tree = jax.tree.flatten(item)
        size = sum(x.size * x.dtype.itemsize for x in leaves)
        return cls(tree, tuple((x.shape, x.dtype) for x in leaves), size)

    def write(self, file: io.BytesIO, items: Sequence[Any], count: int) -> None:
        """Write `items`, and then zeros until there are `count` items."""
        file.writelines(map(np.ndarray.tobytes, jax.tree_util.tree_leaves(items)))
        if count > len(items):
            file.write(bytes((count - len(items)) * self.size))

    def read(self, data: Array) -> Any:
        """Read the items back, stacked along a new first axis."""
        rows, arrays, start = data.reshape(-1, self.size), [], 0
        for shape, dtype in self.leaves:
            end = start + math.prod(shape) * dtype.itemsize
            arrays.append(rows[:, start:end].view(dtype).reshape(len(rows), *shape))
            start = end
        return jax.tree.unflatten(self.tree, arrays)


class _PackedLayout:
    """A call finds that it is given the same object, and so compares no shapes leaf by leaf."""

    def __init__(self, tree: Any) -> None:
        self.rows, self.members = RowFormat.of(tree, 1), len(jax.tree.leaves(tree)[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PackedLayout) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return self.members


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree:
    """A population's tree that stays on the device between calls, with its small leaves joined."""

    tables: dict[str, Array]  # flat: XLA copies an array whose shape changes on the way in and out
    layout: _PackedLayout = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> PackedTree:
        """Pack a tree whose leaves are `[P, ...]`."""
        return cls({}, _PackedLayout(tree)).repack(tree)

    def repack(self, tree: Any) -> PackedTree:
        """Pack another tree of the same shapes, so that `jit` sees the same layout."""
        return PackedTree(
            {k: x.ravel() for k, x in self.layout.rows.pack(tree).items()}, self.layout
        )

    def unpack(self) -> Any:
        """The tree that was packed."""
        return self.layout.rows.unpack(
            {k: x.reshape(self.layout.members, -1) for k, x in self.tables.items()}
        )
