"""Walking a jaxpr: its constants, calls, branches and loops."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.translation import arithmetic, indexing
from jaxrl.accel.cuda.kernels.translation.definitions import DEFINITIONS
from jaxrl.accel.cuda.kernels.translation.listing import Atom, Listing
from jaxrl.accel.cuda.kernels.translation.tensors import (
    C_TYPES,
    KEY,
    Equation,
    Tensor,
    Variables,
    allocated,
    literal,
    repeat,
    scalars,
)
from jaxrl.core.jaxprs import CALLS, Scope, bodies

_LARGEST_ARRAY = 2**14  # elements
_UNROLLED_SCAN = 4  # steps
_TRANSLATORS = arithmetic.TRANSLATORS | indexing.TRANSLATORS


def _objection(aval: Any, table: bool = False) -> str | None:
    if str(aval.dtype) not in C_TYPES:
        return f"it uses values of type {aval.dtype}"
    if aval.size > _LARGEST_ARRAY and not table:
        return f"it uses an array of {aval.size:,} elements, and the limit is {_LARGEST_ARRAY:,}"
    return None


class JaxprWalk:
    """Writes a jaxpr into a listing. What it cannot write is an error only if a result needs it."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.captured: dict[str, Any] = {}  # each array in `constants`, by its leaf's name

    def loaded(self, aval: Any, leaf: str, source: str, table: bool = False) -> Tensor:
        """The tensor that is the `leaf` of an argument or of the constants."""
        if reason := _objection(aval, table):
            return self._refused(aval, reason)

        def read(index: Atom) -> Atom:
            return self.listing.value(C_TYPES[str(aval.dtype)], f"load<{leaf}>({source}, {index})")

        self.listing.fixed.add(leaf)
        return Tensor(self.listing, aval.shape, aval.dtype, read, table=table)

    def run(self, closed: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The results of a jaxpr, closed or not, on these arguments."""
        jaxpr = getattr(closed, "jaxpr", closed)
        atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
        readers = collections.Counter(atom for atom in atoms if not isinstance(atom, Literal))

        def settled(variables: Sequence[Any], values: Sequence[Tensor]) -> list[Tensor]:
            pairs = zip(map(readers.__getitem__, variables), values, strict=True)
            return [x.settled(shared=count > 1) if count else x for count, x in pairs]

        def rule(equation: JaxprEqn, operands: list[Tensor]) -> list[Tensor]:
            return settled(equation.outvars, self._equation(equation, operands))

        scope = Scope(closed, settled(jaxpr.invars, arguments), self._constant)
        constants = settled(jaxpr.constvars, scope.read(jaxpr.constvars))
        scope.values.update(zip(jaxpr.constvars, constants, strict=True))
        return scope.run(jaxpr.eqns, rule).read(jaxpr.outvars)

    def _refused(self, aval: Any, reason: str) -> Tensor:
        name = self.listing.refuse(reason)
        return Tensor(self.listing, aval.shape, aval.dtype, lambda _: name)

    def _constant(self, value: Any, aval: Any) -> Tensor:
        plain = C_TYPES.get(str(aval.dtype), KEY) != KEY and not isinstance(value, jax.core.Tracer)
        if plain and aval.size <= self.listing.small:
            return scalars(self.listing, aval, [literal(x, aval.dtype) for x in np.ravel(value)])
        leaf = next((name for name, x in self.captured.items() if x is value), None)
        self.captured[leaf := leaf or self.listing.name("c")] = value
        return self.loaded(aval, leaf, "constants")

    def _equation(self, equation: JaxprEqn, operands: list[Tensor]) -> Sequence[Tensor]:
        name, params = equation.primitive.name, equation.params
        results: list[Any] = [variable.aval for variable in equation.outvars]
        if name in CALLS:
            return self.run(bodies(equation)[0], operands)
        if equation.effects:
            raise Unsupported(f"it has a side effect ({name})")
        if control := {"cond": self._cond, "scan": self._scan, "while": self._while}.get(name):
            return control(params, results, operands)
        try:
            if name not in _TRANSLATORS and name not in DEFINITIONS:
                raise Unsupported(f"it uses the operation '{name}', which kernels do not have")
            view = name == "reshape" and operands[0].table
            reasons = [_objection(x, view) for x in results]
            reasons += [_objection(x, x.table) for x in operands]
            if reason := next(filter(None, reasons), None):
                raise Unsupported(reason)
            if name in DEFINITIONS:
                examples = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
                definition = functools.partial(DEFINITIONS[name], equation)
                return self.run(jax.make_jaxpr(definition)(*examples), operands)
            found = _TRANSLATORS[name](Equation(self.listing, params, results), *operands)
        except Unsupported as reason:
            return [self._refused(aval, str(reason)) for aval in results]
        return [found] if isinstance(found, Tensor) else found

    def _cond(self, params: Any, results: list[Any], operands: list[Tensor]) -> list[Tensor]:
        if platforms := params.get("branches_platforms"):  # from `lax.platform_dependent`
            own = (names is None or "cuda" in names for names in platforms)
            for branch in itertools.compress(params["branches"], own):
                return self.run(branch, operands[1:])
        which, *given = (x.settled(shared=True) for x in operands)
        variables, number = Variables(self.listing, results), which.read(0)
        for i, branch in enumerate(params["branches"]):
            with self.listing.block(f"if ({number} == {i})"):
                variables.assign(self.run(branch, given))
        return variables.read()

    def _while(self, params: Any, results: list[Any], operands: list[Tensor]) -> list[Tensor]:
        split, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        given = [x.settled(shared=True) for x in operands[:fixed]]
        variables, going = Variables(self.listing, results), self.listing.name("m")
        variables.assign(operands[fixed:])
        with self.listing.block(f"for (bool {going} = true; {going};)"):
            carry = [x.settled(shared=True) for x in variables.read()]
            (test,) = self.run(params["cond_jaxpr"], [*given[:split], *carry])
            if test.size > 1:
                raise Unsupported("it has a while loop under vmap whose turns differ in number")
            self.listing.do(f"{going} = {test.read(0)};", going)
            with self.listing.block(f"if ({going})"):
                after = self.run(params["body_jaxpr"], [*given[split:], *variables.read()])
                variables.assign(after, from_themselves=True)
        return variables.read()

    def _scan(self, params: Any, results: list[Any], operands: list[Tensor]) -> list[Tensor]:
        listing, length = self.listing, params["length"]
        if "ft_in" in params:  # from JAX 0.11
            fixed, carried, _ = map(len, params["ft_in"].unpack())
        else:
            fixed, carried = params["num_consts"], params["num_carry"]
        given = [x.settled(shared=True) for x in operands[:fixed]]

        def row(x: Tensor, t: Atom) -> Tensor:
            size = x.size // length
            return Tensor(
                listing, x.shape[1:], x.dtype, lambda i: x.read(listing.add(i, t, size)), x.cost
            )

        def placed(rows: Tensor, y: Tensor, t: Atom) -> Tensor:
            update = Tensor(listing, (1, *y.shape), y.dtype, y.read)
            return indexing.written(rows, [t, *[0] * len(y.shape)], update)

        def step(turn: Atom, carry: list[Tensor]) -> list[Tensor]:
            t = listing.add(length - 1, turn, -1) if params["reverse"] else turn
            xs = [row(x, t) for x in operands[fixed + carried :]]
            found = self.run(params["jaxpr"], [*given, *carry[:carried], *xs])
            pairs = zip(carry[carried:], found[carried:], strict=True)
            return [*found[:carried], *(placed(rows, y, t) for rows, y in pairs)]

        def unwritten(aval: Any) -> Tensor:
            if aval.size > listing.small:
                return allocated(listing, aval)
            return scalars(listing, aval, [f"zero<{C_TYPES.get(str(aval.dtype))}>()"] * aval.size)

        start = [*operands[fixed : fixed + carried], *map(unwritten, results[carried:])]
        return repeat(listing, (0, length), step, start, _UNROLLED_SCAN)
