"""Matrix products with float16 operands and float32 sums, over the range of float32.

float16 has the mantissa of TF32, which XLA uses by default, but ends at 65,504. So each operand is
first multiplied by the power of two that puts its largest magnitude in [2^14, 2^15), which is
exact, and the product is scaled back in float32. Nothing overflows, and every entry down to 2^-28
of the largest keeps all 11 bits.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

_TOP = 14
_MANTISSA_BITS, _BIAS = 23, 127  # of float32


class Operand(NamedTuple):
    """A matrix that equals `digits * unit`."""

    digits: Array  # [M, K] float16
    unit: Array | float  # a power of two: a scalar, or [M, 1] for one to a row


def largest(x: Array, by_row: bool = False) -> Array:
    """The largest magnitude in a matrix, or in each of its rows as a column."""
    rows = jnp.abs(x).max(1)
    return rows[:, None] if by_row else rows.max()


def narrow(x: Array, bound: Array | None = None) -> Operand:
    """Round `x` to float16 digits. `bound`, by default `largest(x)`, is at least its magnitude."""
    bits = lax.bitcast_convert_type(largest(x) if bound is None else bound, jnp.int32)
    # The floor keeps both the unit and its reciprocal normal numbers when `x` is all zeros.
    exponent = jnp.maximum(((bits >> _MANTISSA_BITS) & 0xFF) - _TOP, 1)
    digits = x * _power_of_two(2 * _BIAS - exponent)
    return Operand(digits.astype(jnp.float16), _power_of_two(exponent))


def narrow_rows(matrices: Sequence[Array]) -> list[Operand]:
    """Give each row its own unit, so that no row's result depends on its neighbours.

    The matrices share their units, because finding one makes a block's warps wait for each other.
    """
    bound = largest(functools.reduce(jnp.maximum, map(jnp.abs, matrices)), by_row=True)
    return [narrow(x, bound) for x in matrices]


def narrow_fraction(x: Array) -> Operand:
    """`narrow` for values known to lie in [-1, 1], with no search for the largest."""
    return Operand((x * 2.0**_TOP).astype(jnp.float16), 2.0**-_TOP)


def product(a: Operand, b: Operand, axes: tuple[int, int] = (1, 0)) -> Array:
    """Contract `axes[0]` of `a` with `axes[1]` of `b`. Only the rows of `a` may differ in unit."""
    dimensions = (((axes[0],), (axes[1],)), ((), ()))
    sums = lax.dot_general(
        a.digits, b.digits, dimensions, lax.Precision.DEFAULT, preferred_element_type=jnp.float32
    )
    return sums * (a.unit * b.unit)


def _power_of_two(biased_exponent: Array) -> Array:
    return lax.bitcast_convert_type(biased_exponent << _MANTISSA_BITS, jnp.float32)
