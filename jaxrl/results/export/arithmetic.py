"""The rules for elementwise operations, reductions and sorting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.results.export.graph import Inexpressible, Operation, Rule, Tensor, stored_as

_SAME_NAME = "abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor log sign sin sinh"
_OPERATORS = {name: name.title() for name in f"{_SAME_NAME} sqrt tan tanh".split()} | {
    "logistic": "Sigmoid"
}
_COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}


def _number(op: Operation, x: Tensor) -> Any:
    """`x`, with truth values as integers, for an operator that takes only numbers."""
    return op.graph.cast(x, np.int32) if x.dtype == bool else x


def _wrapped(op: Operation, name: str) -> str:
    """A result within the range of its JAX dtype, which can be narrower than the graph's."""
    stored = stored_as(op.dtype)
    if stored.kind == "i" and stored != op.dtype:
        return op.graph.cast(op.graph.cast(name, op.dtype), stored)
    return op.graph.cast(name, bool) if stored.kind == "b" else name


def _plain(operator: str, op: Operation, *operands: Tensor) -> str:
    return op.graph.add(operator, *operands)


def _numeric(operator: str, op: Operation, *operands: Tensor, **attributes: Any) -> str:
    numbers = [_number(op, x) for x in operands]
    return _wrapped(op, op.graph.add(operator, *numbers, **attributes))


def _compare(operator: str, op: Operation, a: Tensor, b: Tensor) -> str:
    return op.graph.add(operator, _number(op, a), _number(op, b))


def _logical(name: str, op: Operation, *operands: Tensor) -> str:
    if op.dtype != bool:
        raise Inexpressible(f"a bitwise '{name}' of integers")
    return op.graph.add(name.title(), *operands)


def _convert(op: Operation, x: Tensor) -> str:
    stored = stored_as(op.dtype)
    name = x.value if stored == stored_as(x.dtype) else op.graph.cast(x, stored)
    return name if stored.kind == "b" or np.can_cast(x.dtype, op.dtype) else _wrapped(op, name)


def _select(op: Operation, which: Tensor, *cases: Tensor) -> Any:
    def in_turn(which: Array, *cases: Array) -> Array:
        first, *others = cases
        return lax.select(which == 0, first, in_turn(which - 1, *others)) if others else first

    if which.dtype != bool:
        return op.call(in_turn, which, *cases)
    name = op.graph.add("Where", which, _number(op, cases[1]), _number(op, cases[0]))
    return op.graph.cast(name, bool) if op.dtype == bool else name


def _round(op: Operation, x: Tensor) -> Any:
    if op.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return op.graph.add("Round", x)
    return op.call(lambda x: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5), x)


def _integer_power(op: Operation, x: Tensor) -> Any:
    def power(x: Array, n: int) -> Array:
        if n < 2:
            return x if n == 1 else jnp.ones_like(x) if n == 0 else 1 / power(x, -n)
        return power(x * x, n // 2) * x if n % 2 else power(x * x, n // 2)

    return op.call(lambda x: power(x, op.params["y"]), x)


def _atan2(y: Array, x: Array) -> Array:
    angle = jnp.arctan(jnp.where(y == 0, 0, y / x))
    return jnp.where(x < 0, angle + jnp.where(y < 0, -math.pi, math.pi), angle)


def _defined_as(function: Callable[..., Array]) -> Rule:
    return lambda op, *operands: op.call(function, *operands)


def _reduce(operator: str, op: Operation, x: Tensor) -> Any:
    axes = list(op.params["axes"])
    if not axes:  # which ONNX would take for all of them
        return x
    if x.dtype != bool and operator in ("And", "Or"):
        raise Inexpressible(f"a bitwise '{operator.lower()}' of integers")
    if operator == "Sum":  # it alone takes its axes as an operand
        return _wrapped(op, op.graph.add("ReduceSum", x, op.graph.sizes(axes), keepdims=0))
    operator = {"And": "Min", "Or": "Max"}.get(operator, operator)
    return _numeric(f"Reduce{operator}", op, x, axes=axes, keepdims=0)


def _position(operator: str, op: Operation, x: Tensor) -> str:
    (axis,) = op.params["axes"]
    found = op.graph.add(operator, _number(op, x), axis=axis, keepdims=0)
    return op.graph.cast(found, stored_as(op.dtype))


def _cumulative_sum(op: Operation, x: Tensor) -> str:
    axis, reverse = np.int64(op.params["axis"]), int(op.params["reverse"])
    return _wrapped(op, op.graph.add("CumSum", x, axis, reverse=reverse))


def _cumulative(combine: Callable[..., Array], op: Operation, x: Tensor) -> Any:
    axis, reverse = op.params["axis"], op.params["reverse"]
    return op.call(lambda x: lax.associative_scan(combine, x, reverse, axis), x)


def _sort(op: Operation, *arrays: Tensor) -> list[str]:
    if op.params["num_keys"] > 1:
        raise Inexpressible("a sort by several keys")
    graph, axis = op.graph, op.params["dimension"]
    count = graph.sizes([op.shape[axis]])
    _, order = graph.add_several("TopK", 2, _number(op, arrays[0]), count, axis=axis, largest=0)
    return [graph.add("GatherElements", x, order, axis=axis) for x in arrays]


def _top_k(op: Operation, x: Tensor) -> list[str]:
    count, axis = op.graph.sizes([op.params["k"]]), op.params["axis"]
    values, places = op.graph.add_several("TopK", 2, x, count, axis=axis)
    return [values, op.graph.cast(places, np.int32)]


def _family(rule: Rule, arguments: dict[str, Any]) -> dict[str, Rule]:
    """For each primitive, `rule` with its own first argument."""
    return {name: functools.partial(rule, first) for name, first in arguments.items()}


RULES: dict[str, Rule] = {
    **_family(_plain, _OPERATORS),
    **_family(
        _numeric,
        {name: name.title() for name in ["add", "div", "max", "min", "mul", "neg", "pow", "sub"]},
    ),
    **_family(_compare, _COMPARISONS),
    **_family(_logical, {name: name for name in ("and", "not", "or", "xor")}),
    **_family(
        _reduce, {f"reduce_{n.lower()}": n for n in ["And", "Max", "Min", "Or", "Prod", "Sum"]}
    ),
    **_family(_position, {"argmax": "ArgMax", "argmin": "ArgMin"}),
    **_family(_cumulative, {"cummax": lax.max, "cummin": lax.min, "cumprod": lax.mul}),
    "add_any": _defined_as(lax.add),
    "atan2": _defined_as(_atan2),
    "cbrt": _defined_as(lambda x: jnp.sign(x) * jnp.abs(x) ** (1 / 3)),
    "clamp": _defined_as(lambda low, x, high: lax.min(lax.max(x, low), high)),
    "convert_element_type": _convert,
    "cumsum": _cumulative_sum,
    "erfc": _defined_as(lambda x: 1 - lax.erf(x)),
    "exp2": _defined_as(lambda x: jnp.exp(x * math.log(2))),
    "expm1": _defined_as(lambda x: jnp.exp(x) - 1),
    "integer_pow": _integer_power,
    "is_finite": _defined_as(lambda x: jnp.abs(x) < math.inf),
    "log1p": _defined_as(lambda x: jnp.log(1 + x)),
    "ne": _defined_as(lambda a, b: ~(a == b)),
    "one_minus_square": _defined_as(lambda x: (1 + x) * (1 - x)),
    "rem": functools.partial(_numeric, "Mod", fmod=1),
    "round": _round,
    "rsqrt": _defined_as(lambda x: 1 / jnp.sqrt(x)),
    "select_n": _select,
    "sort": _sort,
    "square": _defined_as(lambda x: x * x),
    "top_k": _top_k,
}
