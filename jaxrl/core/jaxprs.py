"""The one walk over a jaxpr. Each translation, into NumPy, ONNX or C++, gives it its own rule."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal

# Primitives that only call their one body, as long as nothing transforms them any more.
CALLS = {
    "jit",
    "closed_call",
    "eval_jaxpr",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "custom_vmap_call",
}
LOOPS = {"scan", "while", "cond"}


class Scope:
    """The values of one jaxpr's variables. What a value is, is up to the interpreter.

    Args:
        closed: a jaxpr, with or without its constants.
        arguments: a value for each of its inputs.
        constant: makes a value from a constant or a literal, and its shape and dtype.
    """

    def __init__(
        self,
        closed: Any,
        arguments: Sequence[Any],
        constant: Callable[[Any, Any], Any] = lambda value, aval: value,
    ) -> None:
        self.jaxpr, self._constant = getattr(closed, "jaxpr", closed), constant
        self.values = dict(zip(self.jaxpr.invars, arguments, strict=True))
        for variable, value in zip(
            self.jaxpr.constvars, getattr(closed, "consts", ()), strict=True
        ):
            self.values[variable] = constant(value, variable.aval)

    def read(self, atoms: Iterable[Any]) -> list[Any]:
        """Return the values of some variables and literals."""
        return [
            self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else self.values[atom]
            for atom in atoms
        ]

    def run(
        self, equations: Iterable[JaxprEqn], rule: Callable[[JaxprEqn, list[Any]], Sequence[Any]]
    ) -> Scope:
        """Give each equation's outputs the values `rule(equation, operands)`, in order."""
        for equation in equations:
            results = rule(equation, self.read(equation.invars))
            self.values.update(zip(equation.outvars, results, strict=True))
        return self

    def copy(self) -> Scope:
        """Return a scope that starts with these values, and keeps its new ones to itself."""
        other = copy.copy(self)
        other.values = dict(self.values)
        return other


def bodies(equation: JaxprEqn) -> list[Any]:
    """Return the jaxprs inside an equation, such as a loop's body or a cond's branches."""
    params = [x for v in equation.params.values() for x in (v if type(v) is tuple else [v])]
    return [each for each in params if hasattr(each, "eqns")]


def rebound(
    equation: JaxprEqn, operands: Sequence[Any], run: Callable[..., Any] | None
) -> list[Any]:
    """Trace an equation again. A loop's or a cond's bodies go through `run(body, *arguments)`."""

    def retraced(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(retraced, param))
        if run and hasattr(param, "eqns"):
            return jax.make_jaxpr(functools.partial(run, param))(*param.in_avals)
        return param

    primitive, params = equation.primitive, equation.params
    if primitive.name in LOOPS:
        params = {name: retraced(value) for name, value in params.items()}
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def nested(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yield these equations, and those in their bodies at any depth."""
    for equation in equations:
        yield equation
        for body in bodies(equation):
            yield from nested(body.eqns)


class OperandAxes(NamedTuple):
    """The axes of one operand of a `dot_general`, by their role."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    summed: tuple[int, ...]

    @classmethod
    def of(cls, equation: JaxprEqn) -> list[OperandAxes]:
        """Return the axes of a `dot_general`'s left operand, and those of its right one."""
        operands: Any = equation.invars
        return [
            cls(batch, tuple(i for i in range(x.aval.ndim) if i not in (*summed, *batch)), summed)
            for x, summed, batch in zip(
                operands, *equation.params["dimension_numbers"], strict=True
            )
        ]

    def as_matrices(self, shape: Sequence[int], left: bool) -> tuple[tuple[int, ...], list[int]]:
        """Return the transposition and reshape that make the operand a stack of matrices.

        A left operand becomes `[..., M, K]`, and a right one `[..., K, N]`.
        """
        rows, columns = (self.free, self.summed) if left else (self.summed, self.free)
        sizes = [math.prod(shape[i] for i in part) for part in (rows, columns)]
        return (*self.batch, *rows, *columns), [*(shape[i] for i in self.batch), *sizes]
