"""The rules for operations that only move elements: reshaping, slicing, padding and indexing."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.results.export.graph import Operation, Rule, Tensor, stored_as


def _reshape(op: Operation, x: Tensor) -> Tensor:
    order = op.params.get("dimensions")
    return op.graph.reshape(x if order is None else op.graph.transpose(x, order), op.shape)


def _broadcast(op: Operation, x: Tensor, *_: Any) -> Any:
    sizes = dict(zip(op.params["broadcast_dimensions"], x.shape, strict=True))
    x = op.graph.reshape(x, [sizes.get(axis, 1) for axis in range(len(op.shape))])
    repeats = [1 if have == want else want for have, want in zip(x.shape, op.shape, strict=True)]
    return x if x.shape == op.shape else op.graph.add("Expand", x, op.graph.sizes(repeats))


def _iota(op: Operation) -> Tensor:
    axis, graph = op.params["dimension"], op.graph
    counted = graph.add("Range", np.int64(0), graph.size(op.shape[axis]), np.int64(1))
    row = Tensor(graph.cast(counted, stored_as(op.dtype)), (op.shape[axis],), op.dtype)
    return op.call(lambda row: lax.broadcast_in_dim(row, op.shape, (axis,)), row)


def _concatenate(op: Operation, *parts: Tensor) -> Any:
    filled = [x for x in parts if 0 not in x.shape]
    if len(filled) == 1:
        return filled[0]
    return op.graph.add("Concat", *filled, axis=op.params["dimension"])


def _slice(op: Operation, x: Tensor) -> Any:
    starts, ends, steps = (op.params[k] for k in ("start_indices", "limit_indices", "strides"))
    axes = [axis for axis, size in enumerate(op.shape) if size != x.shape[axis]]
    columns = starts, ends, range(len(starts)), steps or [1] * len(starts)
    vectors = [op.graph.sizes([column[axis] for axis in axes]) for column in columns]
    return op.graph.add("Slice", x, *vectors) if axes else x


def _split(op: Operation, x: Tensor) -> Any:
    edges = list(itertools.pairwise(itertools.accumulate(op.params["sizes"], initial=0)))
    axis = op.params["axis"]
    return op.call(lambda x: [lax.slice_in_dim(x, *ends, axis=axis) for ends in edges], x)


def _stack(op: Operation, *parts: Tensor) -> Any:
    axis = op.params["axis"]
    return op.call(
        lambda *xs: lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis), *parts
    )


def _unstack(op: Operation, x: Tensor) -> Any:
    axis = op.params["axis"]
    return op.call(lambda x: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])], x)


def _reverse(op: Operation, x: Tensor) -> Any:
    axes = op.params["dimensions"]
    starts, ends = [-1] * len(axes), [np.iinfo(np.int64).min] * len(axes)
    return op.graph.add("Slice", x, *map(op.graph.sizes, (starts, ends, axes, starts)))


def _pad(op: Operation, x: Tensor, value: Tensor) -> Any:
    lows, highs, gaps = zip(*op.params["padding_config"], strict=True)

    def with_gaps(x: Array, value: Array) -> Array:
        """Put a gap after each element by padding a new axis, and then cut the last gap off."""
        pairs = x.reshape([n for size in x.shape for n in (size, 1)])
        spaced = lax.pad(pairs, value, [(0, n, 0) for gap in gaps for n in (0, gap)])
        joined = spaced.reshape([size * (gap + 1) for size, gap in zip(x.shape, gaps, strict=True)])
        ends = zip(lows, highs, gaps, strict=True)
        return lax.pad(joined, value, [(low, high - gap, 0) for low, high, gap in ends])

    if 0 in x.shape:
        return op.call(lambda value: jnp.full(op.shape, value), value)
    if any(gaps):
        return op.call(with_gaps, x, value)
    return op.graph.add("Pad", x, op.graph.sizes(lows + highs), value)


class _Windows(NamedTuple):
    """The parts of an array that a gather reads, or that a scatter writes.

    Attributes:
        array: The array's shape.
        shape: The shape of all windows together: a gather's result, or a scatter's updates.
        inner: For each axis of `shape` that runs within a window, the array's axis along it.
        indexed: The axes of the array along which an index gives each window's start.
        paired: For each batch axis of the indices, the array's axis that goes with it.
    """

    array: tuple[Any, ...]
    shape: tuple[Any, ...]
    inner: dict[int, int]
    indexed: Sequence[int]
    paired: dict[int, int]

    @classmethod
    def of(cls, array: Tensor, shape: tuple[Any, ...], numbers: Any) -> _Windows:
        """Read a gather's or a scatter's dimension numbers, whose fields are in the same order."""
        inner, dropped, indexed, array_batch, index_batch = numbers
        kept = [axis for axis in range(len(array.shape)) if axis not in (*dropped, *array_batch)]
        paired = dict(zip(index_batch, array_batch, strict=True))
        return cls(array.shape, shape, dict(zip(inner, kept, strict=True)), indexed, paired)

    def coordinates(self, indices: Array) -> list[Array]:
        """Where each element is, `[*shape, axes]`, and whether its window fits in the array.

        A window that does not fit is moved so that it does.
        """
        outer = [axis for axis in range(len(self.shape)) if axis not in self.inner]
        widths = {axis: self.shape[own] for own, axis in self.inner.items()}
        at = [jnp.zeros(self.shape, jnp.int32)] * len(self.array)
        fits = jnp.ones(self.shape, bool)
        for own, axis in (self.inner | {outer[i]: axis for i, axis in self.paired.items()}).items():
            at[axis] = lax.broadcasted_iota(jnp.int32, self.shape, own)
        for i, axis in enumerate(self.indexed):
            start = lax.broadcast_in_dim(indices[..., i].astype(jnp.int32), self.shape, outer)
            moved = start.clip(0, self.array[axis] - widths.get(axis, 1))
            at[axis], fits = at[axis] + moved, fits & (moved == start)
        return [jnp.stack(at, -1), fits]


def _read(op: Operation, x: Tensor, windows: _Windows, indices: Tensor, fill: Any = None) -> Any:
    at, fits = op.call(windows.coordinates, indices)
    found = Tensor(op.graph.add("GatherND", x, op.graph.cast(at, np.int64)), op.shape, op.dtype)
    if fill is None:
        return found
    return op.call(lambda fits, x: jnp.where(fits, x, np.asarray(fill, op.dtype)), fits, found)


def _gather(op: Operation, x: Tensor, indices: Tensor) -> Any:
    fills = op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    windows = _Windows.of(x, op.shape, op.params["dimension_numbers"])
    return _read(op, x, windows, indices, op.params["fill_value"] if fills else None)


def _scatter(reduction: str, op: Operation, x: Tensor, indices: Tensor, updates: Tensor) -> Any:
    windows = _Windows.of(x, updates.shape, op.params["dimension_numbers"])
    drops = op.params["mode"] != lax.GatherScatterMode.CLIP
    axis = max(windows.indexed, default=0)

    def with_spare(x: Array, indices: Array) -> list[Array]:
        """Add a slice to the array, for the updates that are out of bounds."""
        at, fits = windows.coordinates(indices)
        spare = drops & ~fits[..., None] & (np.arange(x.ndim) == axis)
        widths = [(0, int(each == axis)) for each in range(x.ndim)]
        return [jnp.pad(x, widths), jnp.where(spare, x.shape[axis], at)]

    wider, at = op.call(with_spare, x, indices)
    places = op.graph.cast(at, np.int64)
    name = op.graph.add("ScatterND", wider, places, updates, reduction=reduction)
    return op.call(lambda x: lax.slice(x, [0] * x.ndim, op.shape), wider._replace(value=name))


def _starts(op: Operation, starts: Sequence[Tensor]) -> Tensor:
    return op.call(lambda *starts: jnp.stack(starts), *starts)


def _dynamic_slice(op: Operation, x: Tensor, *starts: Tensor) -> Any:
    axes = tuple(range(len(starts)))
    return _read(op, x, _Windows.of(x, op.shape, (axes, (), axes, (), ())), _starts(op, starts))


def _dynamic_update(op: Operation, x: Tensor, update: Tensor, *starts: Tensor) -> str:
    axes = tuple(range(len(starts)))
    windows = _Windows.of(x, update.shape, (axes, (), axes, (), ()))
    at, _ = op.call(windows.coordinates, _starts(op, starts))
    return op.graph.add("ScatterND", x, op.graph.cast(at, np.int64), update)


_IDENTITIES = "copy device_put name optimization_barrier reduce_precision stop_gradient"

RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES.split(), lambda op, *operands: list(operands)),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "dim_as_value": lambda op: op.graph.cast(op.graph.size(op.params["dim"]), stored_as(op.dtype)),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "scatter": functools.partial(_scatter, "none"),
    "scatter-add": functools.partial(_scatter, "add"),
    "scatter-mul": functools.partial(_scatter, "mul"),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda op, x: op.graph.reshape(x, op.shape),
    "stack": _stack,
    "tile": lambda op, x: op.graph.add("Tile", x, op.graph.sizes(op.params["reps"])),
    "transpose": lambda op, x: op.graph.transpose(x, op.params["permutation"]),
    "unstack": _unstack,
}
