"""Matrix products in the form that a CPU runs fastest."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_FEW_ROWS, _FEW_INPUTS = 4, 8


def product(x: Array, weights: Array, *_: Any, **__: Any) -> Array:
    """`x @ weights`. The signature is that of a Flax layer's `dot_general`."""
    if jax.default_backend() != "cpu" or x.ndim != 2:
        return x @ weights
    if len(x) <= _FEW_ROWS:
        return _row_by_row(x, weights)
    return _narrow(x, weights) if weights.shape[1] <= _FEW_ROWS else x @ weights


@jax.jit
def _row_by_row(x: Array, weights: Array) -> Array:
    """A library call costs more than a few rows do, and keeps XLA from inlining a step loop."""
    if len(weights) <= _FEW_INPUTS:
        return jnp.asarray(sum(x[:, i, None] * row for i, row in enumerate(weights)))
    return jnp.stack([row @ weights for row in x])


@jax.custom_vjp
def _narrow(x: Array, weights: Array) -> Array:
    """A head with a few outputs, whose plain gradient costs as much as a hidden layer's."""
    return x @ weights


def _narrow_backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, weights = saved
    return _row_by_row(cotangent, weights.T), _row_by_row(cotangent.T, x).T


_narrow.defvjp(lambda x, weights: (x @ weights, (x, weights)), _narrow_backward)
