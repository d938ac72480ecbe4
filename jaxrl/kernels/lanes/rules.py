"""Primitives of arithmetic, reduction and layout, as functions of boxes of lanes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxrl.kernels.errors import Unsupported
from jaxrl.kernels.lanes import graph
from jaxrl.kernels.lanes.graph import Box, Call, Lane, apply, box, constant, each
from jaxrl.kernels.lanes.operations import ELEMENTWISE

Rule = Callable[..., Box | Sequence[Box]]
"""Takes a `Call` and the operands."""


def _elementwise(operation: str, call: Call, *operands: Box) -> Box:
    if call.params.get("out_dtype") is not None:
        operands = tuple(_convert(call, x) for x in operands)
    return each(functools.partial(apply, operation), *operands)


def _convert(call: Call, x: Box) -> Box:
    return each(lambda lane: graph.convert(lane, call.dtype), x)


def _bitcast(call: Call, x: Box) -> Box:
    if call.shape != x.shape:
        raise Unsupported("it reinterprets bits as a type of another width")
    return each(lambda lane: Lane("bitcast", call.dtype, (lane,), (call.dtype,)), x)


def _integer_pow(call: Call, x: Box) -> Box:
    return each(lambda lane: apply("integer_pow", lane, static=(call.params["y"],)), x)


def _round(call: Call, x: Box) -> Box:
    to_even = call.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return each(lambda lane: apply("round", lane, static=(to_even,)), x)


def clamp(low: Lane, x: Lane, high: Lane) -> Lane:
    return apply("min", apply("max", x, low), high)


def _grouped(x: Box, *groups: Sequence[int]) -> Box:
    """`x` with one axis for all the axes not named, followed by one for each group."""
    others = [axis for axis in range(x.ndim) if not any(axis in group for group in groups)]
    sizes = [math.prod(x.shape[axis] for axis in group) for group in (others, *groups)]
    return x.transpose([*others, *itertools.chain(*groups)]).reshape(sizes)


def _reduction(combine: Callable[[Box], Lane], call: Call, x: Box) -> Box:
    if x.size == 0:
        raise Unsupported("it reduces an empty array")
    return box(map(combine, _grouped(x, call.params["axes"])), call.shape)


def _position(beats: str, lanes: Box) -> Lane:
    """Where the first extreme is. As in XLA, a NaN beats every number."""
    best, position = lanes[0], constant(0, graph.INT)
    for number, lane in enumerate(lanes[1:], 1):
        better = apply(beats, lane, best)
        if lane.dtype.kind == "f":
            first_nan = apply("and", apply("ne", lane, lane), apply("eq", best, best))
            better = apply("or", better, first_nan)
        best = graph.select(better, lane, best)
        position = graph.select(better, constant(number, graph.INT), position)
    return position


def _arg_reduction(beats: str, call: Call, x: Box) -> Box:
    return _convert(call, _reduction(functools.partial(_position, beats), call, x))


def _cumulative(operation: str, call: Call, x: Box) -> Box:
    axis, step = call.params["axis"], -1 if call.params["reverse"] else 1
    rows = np.moveaxis(x, axis, -1)[..., ::step]
    combine = functools.partial(apply, operation)
    runs = (itertools.accumulate(row, combine) for row in _grouped(rows, [x.ndim - 1]))
    return np.moveaxis(box(itertools.chain(*runs), rows.shape)[..., ::step], -1, axis)


def _dot_general(call: Call, a: Box, b: Box) -> Box:
    summed, batch = call.params["dimension_numbers"]
    left = _grouped(_convert(call, a), batch[0], summed[0])
    right = _grouped(_convert(call, b), batch[1], summed[1])
    if left.shape[2] == 0:
        raise Unsupported("it multiplies empty matrices")
    sums = (
        graph.fold("add", each(functools.partial(apply, "mul"), row[i], column[i]))
        for i, row, column in itertools.product(range(left.shape[1]), left, right)
    )
    return box(sums, call.shape)


def _iota(call: Call) -> Box:
    positions = np.indices(call.shape)[call.params["dimension"]]
    return each(lambda i: constant(i, call.dtype), positions)


def _broadcast(call: Call, x: Box) -> Box:
    kept = dict(zip(call.params["broadcast_dimensions"], x.shape, strict=True))
    shape = [kept.get(axis, 1) for axis in range(len(call.shape))]
    return np.broadcast_to(x.reshape(shape), call.shape)


def _reshape(call: Call, x: Box) -> Box:
    order = call.params.get("dimensions")
    return (x if order is None else x.transpose(order)).reshape(call.shape)


def _slice(call: Call, x: Box) -> Box:
    starts, limits = call.params["start_indices"], call.params["limit_indices"]
    window: list[Any] = [*map(slice, starts, limits, call.params["strides"] or [1] * x.ndim), ...]
    return x[tuple(window)]


def _pad(call: Call, x: Box, fill: Box) -> Box:
    padded = np.broadcast_to(fill, call.shape).copy()
    low, _, interior = np.array(call.params["padding_config"], int).reshape(-1, 3).T
    for index, lane in np.ndenumerate(x):
        target = low + np.array(index, int) * (interior + 1)
        if np.all((target >= 0) & (target < call.shape)):
            padded[tuple(target)] = lane
    return padded


def _split(call: Call, x: Box) -> list[Box]:
    return np.split(x, np.cumsum(call.params["sizes"])[:-1], call.params["axis"])


def unstack(x: Box, axis: int = 0) -> list[Box]:
    return [np.moveaxis(x, axis, 0)[i, ...] for i in range(x.shape[axis])]


_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_REDUCERS = {**_COMBINERS, "and": "and", "or": "or", "xor": "xor"}
_IDENTITIES = ("copy", "stop_gradient", "name", "reshard", "sharding_constraint", "device_put")

RULES: dict[str, Rule] = {
    **{name: functools.partial(_elementwise, name) for name in ELEMENTWISE},
    **{
        f"reduce_{name}": functools.partial(_reduction, functools.partial(graph.fold, operation))
        for name, operation in _REDUCERS.items()
    },
    **{f"cum{name}": functools.partial(_cumulative, op) for name, op in _COMBINERS.items()},
    **dict.fromkeys((*_IDENTITIES, "optimization_barrier"), lambda call, *xs: xs),
    "argmax": functools.partial(_arg_reduction, "gt"),
    "argmin": functools.partial(_arg_reduction, "lt"),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "clamp": lambda call, *operands: each(clamp, *operands),
    "concatenate": lambda call, *xs: np.concatenate(xs, call.params["dimension"]),
    "convert_element_type": _convert,
    "dot_general": _dot_general,
    "integer_pow": _integer_pow,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda call, x: np.flip(x, call.params["dimensions"]),
    "round": _round,
    "select_n": lambda call, *operands: each(graph.choose, *operands),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda call, x: x.reshape(call.shape),
    "stack": lambda call, *xs: np.stack(xs, call.params["axis"]),
    "tile": lambda call, x: np.tile(x, call.params["reps"]),
    "transpose": lambda call, x: x.transpose(call.params["permutation"]),
    "unstack": lambda call, x: unstack(x, call.params["axis"]),
}
