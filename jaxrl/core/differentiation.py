"""Differentiating through training, for `jax.grad` of a metric with respect to a setting.

Training takes short cuts that have no derivative: it packs floats into integer words, ends loops
early, and takes the square root of zero. While it is traced for a derivative it does without them.
Any other program stays as it is.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

Tree = TypeVar("Tree")
_ACTIVE = contextvars.ContextVar("differentiable", default=False)
_TINY, _HUGE = 1e-20, 1e12


@contextlib.contextmanager
def differentiable() -> Iterator[None]:
    """Trace training in the form that can be differentiated."""
    token = _ACTIVE.set(True)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


def is_differentiable() -> bool:
    """Whether training is being traced for a derivative."""
    return _ACTIVE.get()


def with_derivative(fast: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, except that JAX differentiates `plain`, which must compute the same."""
    function = jax.custom_jvp(fast)

    @function.defjvp
    def derivative(primals: Any, tangents: Any) -> Any:
        with differentiable():
            return jax.jvp(plain, primals, tangents)

    return function


def off_zero(x: Array) -> Array:
    """`x >= 0`, kept just above 0 for a derivative, which a root of 0 would make NaN."""
    return jnp.where(x < _TINY, _TINY, x) if is_differentiable() else x


def finite(limit: Array) -> Array:
    """A limit, with "none" as a huge number for a derivative, which infinity would make NaN."""
    return jnp.minimum(limit, _HUGE) if is_differentiable() else limit


def with_safe_roots(compute: Callable[[], Tree]) -> Tree:
    """`compute()`, for code that is not ours and takes square roots, as optimisers do.

    Adam takes the root of 0 for a weight that has had no gradient, and RAdam takes one of a
    negative number and then discards it. For a derivative, both roots are a constant 0.
    """

    def root(x: Array) -> Array:
        return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)

    return _replacing("sqrt", root, compute)


def without_stop_gradient(compute: Callable[[], Tree]) -> Tree:
    """`compute()`, for code that is not ours and would hide a part of the derivative."""
    return _replacing("stop_gradient", lambda x: x, compute)


def _replacing(primitive: str, new: Callable[[Array], Array], compute: Callable[[], Tree]) -> Tree:
    """`compute()`. For a derivative, `new` stands in for each use of an elementwise primitive."""
    if not is_differentiable():
        return compute()
    as_call = jax.make_jaxpr(lambda x: jax.jit(new)(x))

    def rewritten(item: Any) -> Any:
        if type(item) is tuple:  # the branches of a `cond`
            return tuple(map(rewritten, item))
        if isinstance(item, ClosedJaxpr):
            return ClosedJaxpr(item.jaxpr.replace(eqns=[*map(equation, item.eqns)]), item.consts)
        return item

    def equation(old: JaxprEqn) -> JaxprEqn:
        if old.primitive.name != primitive:
            return old.replace(params={name: rewritten(x) for name, x in old.params.items()})
        (call,) = as_call(old.invars[0].aval).eqns
        return old.replace(primitive=call.primitive, params=call.params)

    jaxpr, shapes = jax.make_jaxpr(compute, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(rewritten(jaxpr))())
