"""Reads and writes at traced indices, as a select over every place that the window can be."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxrl.kernels.lanes import graph
from jaxrl.kernels.lanes.graph import INT, Box, Call, Lane, apply, constant, each, select
from jaxrl.kernels.lanes.rules import Rule, clamp

Combine = Callable[[Any, Any], Any]


def _places(x: Box, starts: Sequence[Lane], sizes: Sequence[int]) -> Iterator[tuple[Lane, Any]]:
    """Each window inside `x` that `starts` may point at, with the condition that it does."""
    choices = [
        [(graph.equals(start, at), slice(at, at + size)) for at in range(length - size + 1)]
        for start, size, length in zip(starts, sizes, x.shape, strict=True)
    ]
    for place in itertools.product(*choices):
        hit = graph.all_of(condition for condition, _ in place)
        if not hit.known or hit.value:
            yield hit, (*(window for _, window in place), ...)


def _clamped(x: Box, starts: Sequence[Lane], sizes: Sequence[int]) -> list[Lane]:
    zero = constant(0, INT)
    return [
        clamp(zero, graph.convert(start, INT), constant(length - size, INT))
        for start, size, length in zip(starts, sizes, x.shape, strict=True)
    ]


def _read(x: Box, starts: Sequence[Lane], sizes: Sequence[int], fill: Lane | None = None) -> Box:
    """A window of `x`. One that is out of bounds is moved inside, unless there is a `fill`."""
    if fill is None:
        places = _places(x, _clamped(x, starts, sizes), sizes)
        found = x[next(places)[1]]
    else:
        places, found = _places(x, starts, sizes), np.broadcast_to(graph.box([fill]), sizes)
    for hit, window in places:
        found = each(functools.partial(select, hit), x[window], found)
    return found


def _write(x: Box, starts: Sequence[Lane], update: Box, combine: Combine) -> Box:
    """`x` with `update` combined into a window. One that is out of bounds is dropped."""
    result = x.copy()
    for hit, window in _places(x, starts, update.shape):
        changed = each(combine, x[window], update)
        result[window] = each(functools.partial(select, hit), changed, result[window])
    return result


def _replace(old: Any, new: Any) -> Any:
    return new


def _dynamic_slice(call: Call, x: Box, *starts: Box) -> Box:
    return _read(x, [start.item() for start in starts], call.shape)


def _dynamic_update_slice(call: Call, x: Box, update: Box, *starts: Box) -> Box:
    inside = _clamped(x, [start.item() for start in starts], update.shape)
    return _write(x, inside, update, _replace)


def _starts(
    rank: int, indices: Box, indexed: Sequence[int], batched: Sequence[int], by: Sequence[int]
) -> Iterator[list[Lane]]:
    """For each index vector of a gather or scatter, its window's start along every axis."""
    for position in np.ndindex(indices.shape[:-1]):
        starts = dict(zip(indexed, indices[position], strict=True))
        starts |= {axis: constant(position[i], INT) for axis, i in zip(batched, by, strict=True)}
        yield [starts.get(axis, constant(0, INT)) for axis in range(rank)]


def _gather(call: Call, x: Box, indices: Box) -> Box:
    axes, sizes = call.params["dimension_numbers"], call.params["slice_sizes"]
    batching = axes.operand_batching_dims, axes.start_indices_batching_dims
    fills = call.params["mode"] == GatherScatterMode.FILL_OR_DROP
    fill = constant(call.params["fill_value"], call.dtype) if fills else None
    starts = _starts(x.ndim, indices, axes.start_index_map, *batching)
    elements = itertools.chain(*(_read(x, start, sizes, fill).flat for start in starts))
    window = tuple(call.shape[axis] for axis in axes.offset_dims)
    gathered = graph.box(elements, indices.shape[:-1] + window)
    return np.moveaxis(gathered, range(-len(window), 0), axes.offset_dims)


def _scatter(combine: Combine, call: Call, x: Box, indices: Box, updates: Box) -> Box:
    axes = call.params["dimension_numbers"]
    batching = axes.operand_batching_dims, axes.scatter_indices_batching_dims
    window = iter(updates.shape[axis] for axis in axes.update_window_dims)
    single = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    sizes = [1 if axis in single else next(window) for axis in range(x.ndim)]
    updates = np.moveaxis(updates, axes.update_window_dims, range(-len(axes.update_window_dims), 0))
    starts = _starts(x.ndim, indices, axes.scatter_dims_to_operand_dims, *batching)
    for i, start in enumerate(starts):
        clips = call.params["mode"] == GatherScatterMode.CLIP
        update = updates.reshape(-1, *sizes)[i, ...]
        x = _write(x, _clamped(x, start, sizes) if clips else start, update, combine)
    return x


RULES: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, _replace),
    **{
        f"scatter{joint}{operation}": functools.partial(
            _scatter, functools.partial(apply, operation)
        )
        for operation in ("add", "sub", "mul", "min", "max")
        for joint in "-_"
    },
}
