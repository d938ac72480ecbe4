"""Writing a cheap function so that a GPU launches fewer kernels for it.

XLA launches every matrix product and every reduction on its own, however small, and copies a
product's operands out first. Elementwise operations it fuses with their neighbours. So a short
reduction is written out term by term, and a thin product as sums of elementwise products.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from jaxrl.core.jaxprs import CALLS, OperandAxes, Scope, bodies, rebound

_SHORT = 8  # terms of a sum that is written out
_THIN = 4  # rows or columns of a product, each of which becomes a reduction
_KEPT = "as_written"
_REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_and": lax.bitwise_and,
}


def fusible(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with its short reductions and thin products made elementwise."""

    def rewritten(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), _run(jaxpr, *jax.tree.leaves(args)))

    return rewritten


def as_written() -> AbstractContextManager[Any]:
    """A context whose code `fusible` leaves alone, such as a simulator, which may be very long."""
    return jax.named_scope(_KEPT)


def _run(closed: Any, *arguments: Any) -> list[Any]:
    scope = Scope(closed, arguments)
    return scope.run(scope.jaxpr.eqns, _equation).read(scope.jaxpr.outvars)


def _equation(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    name = equation.primitive.name
    if _KEPT in str(equation.source_info.name_stack):
        return rebound(equation, operands, None)
    if name in ("dot_general", "argmax", *_REDUCTIONS):
        rule = _product if name == "dot_general" else _reduction
        if (result := rule(equation, *operands)) is not None:
            return [result]
    elif name in CALLS - {"custom_vmap_call"}:  # a vmap is still to come
        return _run(bodies(equation)[0], *operands)
    return rebound(equation, operands, _run)


def _reduction(equation: JaxprEqn, x: Array) -> Array | None:
    axes, name = equation.params["axes"], equation.primitive.name
    count = math.prod(x.shape[axis] for axis in axes)
    if count > _SHORT:
        # XLA launches reductions of one shape together, so a few sums are made column by column.
        results = x.size // count
        if name == "reduce_sum" and 1 < results == x.shape[-1] <= _THIN and x.ndim - 1 not in axes:
            return jnp.stack([lax.reduce_sum(x[..., i], axes) for i in range(results)], -1)
        return None
    if not count:
        return None
    terms = [x]
    for axis in sorted(axes, reverse=True):
        terms = [lax.index_in_dim(y, i, axis, False) for y in terms for i in range(x.shape[axis])]
    if name != "argmax":
        return functools.reduce(_REDUCTIONS[name], terms)
    best, index = terms[0], jnp.zeros(terms[0].shape, equation.params["index_dtype"])
    for i, term in enumerate(terms[1:], 1):
        better = ~(term <= best) & (best == best)  # the first NaN wins, as in `argmax`
        best, index = jnp.where(better, term, best), jnp.where(better, i, index)
    return index


def _product(equation: JaxprEqn, a: Array, b: Array) -> Array | None:
    result: Any = equation.outvars[0].aval
    if not (a.size and b.size and a.dtype == b.dtype == result.dtype == jnp.float32):
        return None
    left, right = OperandAxes.of(equation)
    (order_a, shape_a), (order_b, shape_b) = (
        left.as_matrices(a.shape, left=True),
        right.as_matrices(b.shape, left=False),
    )
    x, y = a.transpose(order_a).reshape(shape_a), b.transpose(order_b).reshape(shape_b)
    rows, inner, columns = *x.shape[-2:], y.shape[-1]
    if inner <= _SHORT:
        terms = [x[..., :, i : i + 1] * y[..., i : i + 1, :] for i in range(inner)]
        product = functools.reduce(jnp.add, terms)
    elif columns <= _THIN and left.summed == (a.ndim - 1,):  # a head, and not a layer's gradient
        product = jnp.stack(_sums([x * y[..., None, :, i] for i in range(columns)], -1), -1)
    elif rows <= _THIN < columns:
        product = jnp.stack(_sums([x[..., i, :, None] * y for i in range(rows)], -2), -2)
    else:
        return None
    return product.reshape(result.shape)


def _sums(arrays: list[Array], axis: int) -> list[Array]:
    """Each array's sum along `axis`, from one reduction."""
    zeros, axes = [jnp.float32(0)] * len(arrays), (axis % arrays[0].ndim,)
    return lax.reduce(arrays, zeros, lambda xs, ys: [*map(lax.add, xs, ys)], axes)
