"""Elementwise primitives and reductions, each with the meaning that XLA gives it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.translation.listing import Atom, Listing
from jaxrl.accel.cuda.kernels.translation.tensors import (
    C_TYPES,
    COSTLY,
    KEY,
    Equation,
    Tensor,
    Translator,
    repeat,
    scalars,
)

_LIBRARY = """
    acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log
    log1p log2 rsqrt sin sinh sqrt tan tanh
"""
_OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"and": "&", "or": "|", "xor": "^"}
_ARITHMETIC = {"add": "+", "add_any": "+", "sub": "-", "mul": "*"}
_SHIFTS = ("shift_left", "shift_right_arithmetic", "shift_right_logical")

_ANY_TYPE = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()},
    "clamp": "smaller(larger({1}, {0}), {2})",
    "max": "larger({0}, {1})",
    "min": "smaller({0}, {1})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
}
_FLOAT = {
    **{name: f"{name}f({{0}})" for name in _LIBRARY.split()},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_ARITHMETIC | {"div": "/"}).items()},
    **{name: f"{name}f({{0}}, {{1}})" for name in ("atan2", "nextafter", "pow")},
    "abs": "fabsf({0})",
    "erf_inv": "erfinvf({0})",
    "is_finite": "{0} - {0} == 0",
    "logistic": "1 / (1 + expf(-{0}))",
    "neg": "-{0}",
    "one_minus_square": "(1 + {0}) * (1 - {0})",
    "rem": "fmodf({0}, {1})",
    "square": "{0} * {0}",
}
# Signed overflow is undefined in C++, and wraps in XLA.
_INTEGER = {
    **{name: f"Word({{0}}) {sign} Word({{1}})" for name, sign in _ARITHMETIC.items()},
    **{name: f"{name}({{0}}, {{1}})" for name in _SHIFTS},
    "abs": "{0} < 0 ? 0u - Word({0}) : Word({0})",
    "clz": "leading_zeros({0})",
    "div": "quotient({0}, {1})",
    "neg": "0u - Word({0})",
    "not": "~{0}",
    "population_count": "__popc(own_bits({0}))",
    "rem": "leftover({0}, {1})",
    "square": "Word({0}) * Word({0})",
}
_FORMS = {
    "float": _ANY_TYPE | _FLOAT,
    "bool": _ANY_TYPE | {"not": "!{0}", "add": "{0} | {1}", "mul": "{0} & {1}"},
    KEY: {"eq": "same({0}, {1})", "ne": "!same({0}, {1})"},
}
_FOR_INTEGERS = _ANY_TYPE | _INTEGER
_INT = jax.ShapeDtypeStruct((), np.int32)


def apply(listing: Listing, operation: str, kind: str, *operands: Atom, to: str = "") -> Atom:
    """An operation on scalars of the C++ type `kind`. The result has that type, or else `to`."""
    form = _FORMS.get(kind, _FOR_INTEGERS).get(operation)
    if form is None:
        return listing.refuse(f"it applies '{operation}' to values of type {kind}")
    if listing.approximate and kind == "float" and operation == "div":
        inverse = listing.value(kind, f"fast_inverse({operands[1]})")
        return listing.value(kind, f"{operands[0]} * {inverse}")
    if listing.approximate and operation == "sqrt":
        form = "fast_sqrt({0})"
    return listing.value(to or kind, form.format(*operands))


def _mapped(
    equation: Equation, function: Callable[..., Atom], *xs: Tensor, number: int = 0
) -> Tensor:
    """`function` of the operands' elements. An axis of length 1 is broadcast."""
    listing, shape = equation.listing, equation.shape

    def element(x: Tensor, index: Atom) -> Atom:
        if x.shape == shape or x.size == 1:
            return x.read(index if x.size > 1 else 0)
        pairs = zip(listing.unravel(index, shape), x.shape, strict=True)
        return x.at([at if size > 1 else 0 for at, size in pairs])

    xs = tuple(x if x.shape == shape else x.settled(shared=True) for x in xs)
    cost = 1 + sum(x.cost for x in xs)
    return equation.formula(lambda i: function(*(element(x, i) for x in xs)), cost, number)


def _formatted(equation: Equation, form: str, *xs: Tensor) -> Tensor:
    return _mapped(equation, lambda *a: equation.listing.value(equation.kind, form.format(*a)), *xs)


def _elementwise(operation: str, equation: Equation, *xs: Tensor) -> Tensor:
    if equation.params.get("out_dtype") is not None:
        xs = tuple(_converted(x, equation.results[0].dtype) for x in xs)
    function = functools.partial(apply, equation.listing, operation, xs[0].kind, to=equation.kind)
    return _mapped(equation, function, *xs)


def _converted(x: Tensor, dtype: Any) -> Tensor:
    kind = C_TYPES[str(dtype)]
    if kind == x.kind:
        return x
    form = f"truncated<{kind}>({{0}})" if x.kind == "float" and kind != "bool" else "{0}"
    return _formatted(Equation(x.listing, {}, [jax.ShapeDtypeStruct(x.shape, dtype)]), form, x)


def _bitcast(equation: Equation, x: Tensor) -> Tensor:
    if equation.shape != x.shape:
        raise Unsupported("it reinterprets bits as a type of another width")
    return _formatted(equation, f"from_word<{equation.kind}>(to_word({{0}}))", x)


def _integer_pow(equation: Equation, x: Tensor) -> Tensor:
    power = equation.params["y"]
    factors = ["{0}" if x.kind == "float" else "Word({0})"] * abs(power)
    return _formatted(equation, f"{'1 / ' * (power < 0)}({' * '.join(factors) or 1})", x)


def _round(equation: Equation, x: Tensor) -> Tensor:
    to_even = equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return _formatted(equation, "rintf({0})" if to_even else "roundf({0})", x)


def _select(equation: Equation, which: Tensor, *cases: Tensor) -> Tensor:
    def choose(number: Atom, chosen: Atom, *others: Atom) -> Atom:
        for i, other in enumerate(others, 1):
            condition = number if which.kind == "bool" else f"{number} == {i}"
            chosen = equation.listing.select(equation.kind, condition, other, chosen)
        return chosen

    return _mapped(equation, choose, which, *cases)


def _threefry(equation: Equation, *xs: Tensor) -> list[Tensor]:
    def part(number: int, *words: Atom) -> Atom:
        both = equation.listing.value(KEY, f"threefry({', '.join(map(str, words))})")
        return equation.listing.value("unsigned", f"{both}.words[{number}]")

    return [_mapped(equation, functools.partial(part, i), *xs, number=i) for i in (0, 1)]


def _fold(equation: Equation, operation: str, count: Atom, term: Callable[[Atom], Atom]) -> Atom:
    """`term(0)` to `term(count - 1)`, combined in that order."""
    listing, one = equation.listing, jax.ShapeDtypeStruct((), equation.results[0].dtype)
    if count == 0:
        return listing.refuse("it reduces an empty array")

    def step(i: Atom, carry: list[Tensor]) -> list[Tensor]:
        total = apply(listing, operation, equation.kind, carry[0].read(0), term(i))
        return [carry[0].like([total])]

    first = scalars(listing, one, [term(0)])
    return repeat(listing, (1, count), step, [first], listing.small)[0].read(0)


def _along(x: Tensor, axes: Sequence[int], others: list[Atom], index: Atom) -> Atom:
    """The element at a row-major `index` over `axes`. `others` are its remaining coordinates."""
    own = dict(zip(axes, x.listing.unravel(index, tuple(x.shape[a] for a in axes)), strict=True))
    rest = iter(others)
    return x.at([own[axis] if axis in own else next(rest) for axis in range(len(x.shape))])


def _reduce(operation: str, equation: Equation, x: Tensor) -> Tensor:
    axes = equation.params["axes"]
    count = math.prod(x.shape[axis] for axis in axes)
    result = equation.by_coordinates(
        lambda at: _fold(equation, operation, count, functools.partial(_along, x, axes, at)), COSTLY
    )
    # As scalars, the sums of a large array would be written out for each of its elements.
    return result.copied() if result.many_scalars and not x.small else result


def _cumulative(operation: str, equation: Equation, x: Tensor) -> Tensor:
    listing, axis, x = equation.listing, equation.params["axis"], x.settled(shared=True)

    def ordered(i: Atom) -> Atom:
        return listing.add(x.shape[axis] - 1, i, -1) if equation.params["reverse"] else i

    def element(at: list[Atom]) -> Atom:
        count = listing.add(ordered(at.pop(axis)), 1)
        return _fold(equation, operation, count, lambda i: _along(x, [axis], at, ordered(i)))

    return equation.by_coordinates(element, COSTLY)


def _position(beats: str, equation: Equation, x: Tensor) -> Tensor:
    """Where the first extreme is. As in XLA, a NaN beats every number."""
    listing, (axis,) = equation.listing, equation.params["axes"]

    def element(at: list[Atom]) -> Atom:
        def step(i: Atom, carry: list[Tensor]) -> list[Tensor]:
            best, new = carry[0].read(0), _along(x, [axis], at, i)
            text = f"({new} {beats} {best}) | (({new} != {new}) & ({best} == {best}))"
            pairs = zip(carry, (new, i), strict=True)
            better = listing.value("bool", text)
            return [c.like([listing.select(c.kind, better, a, c.read(0))]) for c, a in pairs]

        first = scalars(listing, jax.ShapeDtypeStruct((), x.dtype), [_along(x, [axis], at, 0)])
        start = first, scalars(listing, _INT, [0])
        found = repeat(listing, (1, x.shape[axis]), step, start, listing.small)[1]
        return listing.value(equation.kind, str(found.read(0)))

    return equation.by_coordinates(element, COSTLY)


def _dot_general(equation: Equation, *operands: Tensor) -> Tensor:
    listing, (summed, batch) = equation.listing, equation.params["dimension_numbers"]
    a, b = (_converted(x, equation.results[0].dtype).settled(shared=True) for x in operands)
    shared, split = len(batch[0]), len(a.shape) - len(summed[0])
    count = math.prod(a.shape[axis] for axis in summed[0])

    def element(at: list[Atom]) -> Atom:
        def term(i: Atom) -> Atom:
            index = listing.add(i, listing.ravel(at[:shared], equation.shape[:shared]), count)
            left = _along(a, [*batch[0], *summed[0]], at[shared:split], index)
            right = _along(b, [*batch[1], *summed[1]], at[split:], index)
            return apply(listing, "mul", equation.kind, left, right)

        return _fold(equation, "add", count, term)

    return equation.by_coordinates(element, COSTLY)


_COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_REDUCERS = {**_COMBINERS, "and": "and", "or": "or", "xor": "xor"}

TRANSLATORS: dict[str, Translator] = {
    **{name: functools.partial(_elementwise, name) for name in _FLOAT | _FOR_INTEGERS},
    **{f"reduce_{name}": functools.partial(_reduce, op) for name, op in _REDUCERS.items()},
    **{f"cum{name}": functools.partial(_cumulative, op) for name, op in _COMBINERS.items()},
    "argmax": functools.partial(_position, ">"),
    "argmin": functools.partial(_position, "<"),
    "bitcast_convert_type": _bitcast,
    "convert_element_type": lambda equation, x: _converted(x, equation.results[0].dtype),
    "dot_general": _dot_general,
    "integer_pow": _integer_pow,
    "round": _round,
    "select_n": _select,
    "threefry2x32": _threefry,
}
