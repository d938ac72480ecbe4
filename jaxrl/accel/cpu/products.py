"""Matrix products in the form that a CPU runs fastest."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxrl.core.differentiation import is_differentiable

_FEW_ROWS, _FEW_INPUTS = 4, 8
_PLAIN = contextvars.ContextVar("plain", default=False)


def unfused(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)` so that XLA fuses nothing into the call or out of it."""
    if jax.default_backend() != "cpu":
        return lax.optimization_barrier(function(*lax.optimization_barrier(args)))
    return set_xla_metadata(jax.jit(function)(*args), inlineable="false")


@contextlib.contextmanager
def plain_products() -> Iterator[None]:
    """Trace `product` and `convolution` as plain JAX, for a caller that rewrites them after."""
    token = _PLAIN.set(True)
    try:
        yield
    finally:
        _PLAIN.reset(token)


def is_plain() -> bool:
    """Return whether products and convolutions are to be traced as JAX's own."""
    return jax.default_backend() != "cpu" or _PLAIN.get() or is_differentiable()


def product(x: Array, weights: Array, *_: Any, **__: Any) -> Array:
    """`x @ weights`, for `[..., K]` and `[K, N]`. It can be a Flax layer's `dot_general`."""
    if is_plain() or x.ndim != 2:
        return x @ weights
    return _row_by_row(x, weights) if len(x) <= _FEW_ROWS else _batched(x, weights)


@jax.jit
def _row_by_row(x: Array, weights: Array) -> Array:
    """Multiply a few rows without calling a matrix library.

    Such a call costs more than the arithmetic, and keeps XLA from compiling the loop over env steps
    as one kernel.
    """
    if len(weights) <= _FEW_INPUTS:
        return jnp.asarray(sum(x[:, i, None] * row for i, row in enumerate(weights)))
    return jnp.stack([row @ weights for row in x])


@jax.custom_vjp
def _batched(x: Array, weights: Array) -> Array:
    """Multiply in a call of its own. The gradient does the same.

    XLA then cannot fold a transposition into the product, which would select a slower library. Nor
    does it wake another thread for other work that is ready to run.
    """
    return unfused(jnp.matmul, x, weights)


def _backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, weights = saved
    if weights.shape[1] <= _FEW_ROWS:  # a head's plain gradient costs as much as a hidden layer's
        return _row_by_row(cotangent, weights.T), _row_by_row(cotangent.T, x).T
    across = lax.optimization_barrier(x).T  # a plain copy, not fused with what makes x
    return unfused(jnp.inner, cotangent, weights), unfused(jnp.matmul, across, cotangent)


_batched.defvjp(lambda x, weights: (_batched(x, weights), (x, weights)), _backward)
