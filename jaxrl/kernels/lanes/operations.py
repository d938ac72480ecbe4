"""The elementwise operations that lanes are made of, each with XLA's meaning on a GPU too.

Triton differs from XLA at the edges: its minimum and maximum drop NaNs, it negates 0 to +0, and it
leaves division by zero and long shifts undefined. The interpreter would hide all of that, so these
cases are spelled out.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

_AS_IN_LAX = """
    abs acos acosh add asin asinh atan atan2 atanh cbrt ceil clz cos cosh eq erf_inv exp exp2 expm1
    floor ge gt is_finite le log log1p logistic lt mul ne nextafter population_count pow rsqrt
    select sign sin sinh sqrt sub tan tanh
"""
_ROTATIONS = ((13, 17), (15, 29), (26, 16), (6, 24))  # in even and in odd groups of four rounds
_KEY_PARITY = 0x1BD11BDA


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _extremum(beats: Callable) -> Callable:
    def choose(a: Array, b: Array) -> Array:
        first = lax.bitwise_or(beats(a, b), lax.ne(a, a)) if _is_float(a) else beats(a, b)
        return lax.select(first, a, b)

    return choose


def _division(divide: Callable, by_zero: Callable) -> Callable:
    def guarded(a: Array, b: Array) -> Array:
        if _is_float(a):
            return divide(a, b)
        zero = b == 0
        return lax.select(zero, by_zero(a), divide(a, lax.select(zero, jnp.ones_like(b), b)))

    return guarded


def _shift(shift: Callable) -> Callable:
    def guarded(x: Array, by: Array) -> Array:
        last = jnp.full_like(by, 8 * x.dtype.itemsize - 1)
        short = (by >= 0) & (by <= last)
        emptied = shift(shift(x, last), jnp.ones_like(by))
        return lax.select(short, shift(x, lax.select(short, by, last)), emptied)

    return guarded


def _round(x: Array, to_even: bool) -> Array:
    below = lax.floor(lax.abs(x))
    rest = lax.abs(x) - below
    tie_goes_up = lax.floor(below * 0.5) * 2 != below if to_even else True
    return lax.sign(x) * jnp.where((rest > 0.5) | ((rest == 0.5) & tie_goes_up), below + 1, below)


def _threefry(key0: Array, key1: Array, x0: Array, x1: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011), which is JAX's default generator."""

    def four_rounds(group: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        a, b, first, second, third = carry
        for even, odd in _ROTATIONS:
            by = (even + (odd - even) * (group & 1)).astype(jnp.uint32)
            a = a + b
            b = a ^ ((b << by) | (b >> (32 - by)))
        return a + first, b + second + (group + 1).astype(jnp.uint32), second, third, first

    start = (x0 + key0, x1 + key1, key1, key0 ^ key1 ^ _KEY_PARITY, key0)
    # Unrolled, the rounds take the interpreter's compiler far longer.
    return lax.fori_loop(jnp.int32(0), jnp.int32(5), four_rounds, start)[:2]


ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **{name: getattr(lax, name) for name in _AS_IN_LAX.split()},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "add_any": lax.add,
    "div": _division(lax.div, lambda a: ~jnp.zeros_like(a)),
    "rem": _division(lax.rem, lambda a: a),
    "log2": jnp.log2,
    "max": _extremum(lax.gt),
    "min": _extremum(lax.lt),
    "neg": lambda x: x * -1.0 if _is_float(x) else lax.neg(x),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "shift_left": _shift(lax.shift_left),
    "shift_right_arithmetic": _shift(lax.shift_right_arithmetic),
    "shift_right_logical": _shift(lax.shift_right_logical),
    "square": lambda x: x * x,
}
"""By the name of the primitive, for those whose parameters do not change the result."""

OPERATIONS: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE,
    "bitcast": lax.bitcast_convert_type,
    "convert": lax.convert_element_type,
    "integer_pow": lax.integer_pow,
    "part": lambda parts, index: parts[index],
    "round": _round,
    "threefry": _threefry,
}
"""Each is called with a lane's arguments and then its static values."""
