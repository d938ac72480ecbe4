"""The rules for matrix products, convolutions and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.results.export.graph import (
    Inexpressible,
    Operation,
    Rule,
    Tensor,
    is_symbolic,
    stored_as,
)


def _others(x: Tensor, *axes: int) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis not in axes]


def _product(op: Operation, a: Tensor, b: Tensor) -> Any:
    (summed_a, summed_b), (batch_a, batch_b) = op.params["dimension_numbers"]
    wide = np.int32 if op.dtype == bool else stored_as(op.dtype)
    graph, (a, b) = op.graph, op.call(lambda *xs: [x.astype(wide) for x in xs], a, b)
    free_a, free_b = _others(a, *summed_a, *batch_a), _others(b, *summed_b, *batch_b)
    left = graph.merge(a, [*zip(batch_a), free_a, summed_a])
    right = graph.merge(b, [*zip(batch_b), summed_b, free_b])
    result = Tensor(graph.add("MatMul", left, right), (*left.shape[:-1], right.shape[-1]), wide)
    return op.call(lambda x: x.reshape(op.shape).astype(op.dtype), result)


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    return [int(ends[side]) for side in (0, 1) for ends in padding]


def _convolution(op: Operation, image: Tensor, kernel: Tensor) -> Tensor:
    graph, params, padding = op.graph, op.params, op.params["padding"]
    if params["batch_group_count"] != 1 or is_symbolic(params["feature_group_count"]):
        raise Inexpressible("a convolution whose kernel depends on the observation")
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    image, kernel = graph.transpose(image, image_axes), graph.transpose(kernel, kernel_axes)
    if max(params["lhs_dilation"]) > 1 or min(_pads(padding)) < 0:  # as a transposed one has
        widths = [(*ends, n - 1) for ends, n in zip(padding, params["lhs_dilation"], strict=True)]
        image = op.call(lambda x: lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * 2 + widths), image)
        padding = [(0, 0)] * len(padding)
    name = graph.add(
        "Conv",
        image,
        kernel,
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        pads=_pads(padding),
        group=params["feature_group_count"],
    )
    result = Tensor(name, tuple(op.shape[axis] for axis in result_axes), op.dtype)
    return graph.transpose(result, np.argsort(result_axes).tolist())


def _pool(kind: str, op: Operation, x: Tensor) -> Any:
    graph, params = op.graph, op.params
    if max(*params["base_dilation"], *params["window_dilation"]) > 1:
        raise Inexpressible("pooling with a dilation")
    windows = list(zip(params["window_dimensions"], params["window_strides"], strict=True))
    pooled = [i for i, pair in enumerate(windows) if pair != (1, 1) or any(params["padding"][i])]
    if not pooled:
        return x
    sizes, strides = zip(*(windows[axis] for axis in pooled), strict=True)
    sign, others = -1 if kind == "min" else 1, _others(x, *pooled)

    def scaled(x: Array, factor: int, dtype: Any) -> Array:
        return (x if factor == 1 else x * jnp.float32(factor)).astype(dtype)

    x = op.call(lambda x: scaled(x, sign, jnp.float32), x)
    planes = graph.merge(x, [others, [], *zip(pooled)])  # images of one channel
    pads = _pads([params["padding"][axis] for axis in pooled])
    window = {"kernel_shape": sizes, "strides": strides, "pads": pads}
    if kind == "sum":
        name = graph.add("AveragePool", planes, count_include_pad=1, **window)
    else:
        name = graph.add("MaxPool", planes, **window)
    result = Tensor(name, (*planes.shape[:2], *(op.shape[axis] for axis in pooled)), x.dtype)
    result = graph.reshape(result, [op.shape[axis] for axis in others + pooled])
    result = graph.transpose(result, np.argsort(others + pooled).tolist())
    factor = math.prod(sizes) if kind == "sum" else sign
    return op.call(lambda x: scaled(x, factor, op.dtype), result)


RULES: dict[str, Rule] = {
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    **{f"reduce_window_{kind}": functools.partial(_pool, kind) for kind in ("max", "min", "sum")},
}
