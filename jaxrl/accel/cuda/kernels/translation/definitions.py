"""Primitives that are translated by way of a definition in simpler JAX operations."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry_prng_impl as threefry


def _for_each(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function` of each element of the broadcast `arrays`. A key comes as its two words."""
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    for _ in shape:
        function = jax.vmap(function)
    return function(*(raw(jnp.broadcast_to(x, shape)) for x in arrays))


def raw(x: Array) -> Array:
    """`x` itself, or for random keys their words, on a last axis of 2."""
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def keys(words: Array) -> Array:
    """The random keys that have these words `[..., 2]`."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _counters(equation: JaxprEqn) -> list[Array]:
    shape = equation.params["shape"]
    return [jnp.zeros(shape, jnp.uint32), lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)]


def _sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """A stable sort. Each element's place is the number of those that come before it."""

    def less(a: Array, b: Array) -> Array:
        return (a < b) | ((a == a) & (b != b))

    rows = [jnp.moveaxis(x, dimension, -1) for x in arrays]
    number = jnp.arange(rows[0].shape[-1])
    before = number < number[:, None]
    for x in reversed(rows[:num_keys]):
        other, own = x[..., None, :], x[..., None]
        before = less(other, own) | (~less(own, other) & before)
    order = (before.sum(-1)[..., None, :] == number[:, None]).argmax(-1)
    return [jnp.moveaxis(jnp.take_along_axis(x, order, -1, "clip"), -1, dimension) for x in rows]


def _top_k(equation: JaxprEqn, x: Array) -> list[Array]:
    axis = equation.params.get("axis", -1)
    order = lax.slice_in_dim(
        jnp.argsort(x, axis, descending=True), 0, equation.params["k"], axis=axis
    )
    return [jnp.take_along_axis(x, order, axis), order]


def _totally_ordered(x: Array) -> Array:
    """Integers in the order of the numbers `x`, in which -0 is below 0 and a NaN is outermost."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


# Each takes the equation and its operands. The random ones are JAX's own definitions, so that its
# settings for threefry hold here too.
DEFINITIONS: dict[str, Callable] = {
    "eq_to": lambda e, a, b: _totally_ordered(a) == _totally_ordered(b),
    "iota_2x32_shape": _counters,
    "le_to": lambda e, a, b: _totally_ordered(a) <= _totally_ordered(b),
    "lt_to": lambda e, a, b: _totally_ordered(a) < _totally_ordered(b),
    "random_bits": lambda e, key: _for_each(
        lambda words: threefry.random_bits(words, e.params["bit_width"], e.params["shape"]), key
    ),
    "random_fold_in": lambda e, key, data: keys(_for_each(threefry.fold_in, key, data)),
    "random_gamma": lambda e, *operands: e.primitive.impl(*operands, **e.params),
    "random_seed": lambda e, seed: keys(_for_each(threefry.seed, seed)),
    "random_split": lambda e, key: keys(
        _for_each(lambda words: threefry.split(words, e.params["shape"]), key)
    ),
    "sort": lambda e, *arrays: _sort(*arrays, **e.params),
    "top_k": _top_k,
}
