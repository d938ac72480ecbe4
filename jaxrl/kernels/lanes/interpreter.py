"""Walk a jaxpr, turning its arrays into boxes of lanes and unrolling its control flow."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrl.kernels.errors import Unsupported
from jaxrl.kernels.lanes import graph, indexing, keys, rules
from jaxrl.kernels.lanes.graph import Box, Call, Key, Lane, box, each
from jaxrl.kernels.lanes.operations import ELEMENTWISE

LARGEST_ARRAY = 256
LONGEST_SCAN = 64
_PATIENCE = 200_000  # elements visited, live or dead, before the walk gives up

_RULES = rules.RULES | indexing.RULES | keys.RULES
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_DTYPES = {"bool", "float32", "int8", "int16", "int32", "uint8", "uint16", "uint32"}


def objection(aval: Any) -> str | None:
    """Why an array of this shape and type cannot be lanes, if it cannot."""
    if str(aval.dtype) not in _DTYPES and not keys.is_threefry(aval.dtype):
        return f"it uses values of type {aval.dtype}"
    if aval.size > LARGEST_ARRAY:
        return f"it uses an array of {aval.size} elements, and the limit is {LARGEST_ARRAY}"
    return None


def refusal(aval: Any, reason: str) -> Box:
    lane = graph.refused(reason)
    return np.broadcast_to(
        box([Key((lane, lane)) if keys.is_key(aval.dtype) else lane]), aval.shape
    )


def fresh(aval: Any) -> Box:
    """Input lanes for an array."""
    if reason := objection(aval):
        return refusal(aval, reason)
    if keys.is_key(aval.dtype):
        return keys.wrap(fresh(jax.ShapeDtypeStruct((*aval.shape, 2), graph.WORD)))
    return box((Lane("input", np.dtype(aval.dtype)) for _ in range(aval.size)), aval.shape)


class Interpreter:
    """One walk. What it cannot do becomes refused lanes, which matter only if they are live."""

    def __init__(self) -> None:
        self.captured: list[tuple[jax.Array, Box]] = []
        self._visited = 0

    def run(self, closed: Any, arguments: Sequence[Box]) -> list[Box]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        boxes = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, consts, strict=True):
            boxes[variable] = self._constant(value, variable.aval)

        def read(atom: Any) -> Box:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else boxes[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            boxes.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any, aval: Any) -> Box:
        if reason := objection(aval):
            return refusal(aval, reason)
        if isinstance(value, jax.core.Tracer) or keys.is_key(aval.dtype):
            self.captured.append((value, fresh(aval)))
            return self.captured[-1][1]
        return each(lambda x: graph.constant(x, aval.dtype), np.asarray(value))

    def _equation(self, equation: JaxprEqn, operands: list[Box]) -> Sequence[Box]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], operands)
        if equation.effects:
            raise Unsupported(f"it has a side effect ({name})")
        try:
            results = self._primitive(equation, operands)
        except Unsupported as reason:
            return [refusal(result.aval, str(reason)) for result in equation.outvars]
        return [results] if isinstance(results, np.ndarray) else results

    def _primitive(self, equation: JaxprEqn, operands: list[Box]) -> Box | Sequence[Box]:
        name, params = equation.primitive.name, equation.params
        avals: list[Any] = [atom.aval for atom in (*equation.outvars, *equation.invars)]
        if name == "cond":
            return self._cond(params["branches"], *operands)
        if name == "scan":
            return self._scan(equation, operands)
        if name == "while":
            raise Unsupported(
                "it uses the operation 'while', a loop of no fixed length, as some random draws do "
                "(poisson, gamma)"
            )
        if name not in _RULES and name not in keys.DEFINITIONS:
            raise Unsupported(f"it uses the operation '{name}'")
        if reason := next(filter(None, map(objection, avals)), None):
            raise Unsupported(reason)
        computes = name in ELEMENTWISE or params.get("fill_value") is not None
        if computes and any(keys.is_key(aval.dtype) for aval in avals):
            raise Unsupported(f"it applies '{name}' to random keys")
        self._visited += 1 + avals[0].size
        if self._visited > _PATIENCE:
            raise Unsupported("it has too many operations")
        if name in keys.DEFINITIONS:
            return self._random(equation, operands)
        return _RULES[name](Call(params, avals[0].shape, avals[0].dtype), *operands)

    def _cond(self, branches: Sequence[Any], which: Box, *operands: Box) -> list[Box]:
        results = zip(*(self.run(branch, operands) for branch in branches), strict=True)
        return [each(graph.choose, which, *cases) for cases in results]

    def _scan(self, equation: JaxprEqn, operands: list[Box]) -> list[Box]:
        params, length = equation.params, equation.params["length"]
        if not 0 < length <= LONGEST_SCAN:
            raise Unsupported(f"it has a loop of {length} steps, and the limit is {LONGEST_SCAN}")
        if "ft_in" in params:  # from JAX 0.11
            fixed, carried, _ = map(len, params["ft_in"].unpack())
        else:
            fixed, carried = params["num_consts"], params["num_carry"]
        carry, xs = operands[fixed : fixed + carried], operands[fixed + carried :]
        order, ys = -1 if params["reverse"] else 1, []
        for t in range(length)[::order]:
            results = self.run(
                params["jaxpr"], [*operands[:fixed], *carry, *(x[t, ...] for x in xs)]
            )
            carry = results[:carried]
            ys.append(results[carried:])
        return [*carry, *map(np.stack, zip(*ys[::order], strict=True))]

    def _random(self, equation: JaxprEqn, operands: list[Box]) -> Box:
        """Run a key primitive's definition on the words of each key in turn."""
        result: Any = equation.outvars[0].aval
        one_key = jax.ShapeDtypeStruct((2,), graph.WORD)
        dtypes = [atom.aval.dtype for atom in equation.invars]  # type: ignore[attr-defined]
        examples = [one_key if keys.is_key(d) else jax.ShapeDtypeStruct((), d) for d in dtypes]
        definition = functools.partial(keys.DEFINITIONS[equation.primitive.name], equation.params)
        closed = jax.make_jaxpr(definition)(*examples)
        words: list[Lane] = []
        for elements in np.broadcast(*operands):
            arguments = [box(x.words, (2,)) if isinstance(x, Key) else box([x]) for x in elements]
            words.extend(self.run(closed, arguments)[0].flat)
        if keys.is_key(result.dtype):
            return keys.wrap(box(words, (*result.shape, 2)))
        return box(words, result.shape)
