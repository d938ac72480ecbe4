"""From a jaxpr to lists of NumPy calls, leaving out what no result needs."""

from __future__ import annotations

import contextvars
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrl.ops.transcript import rules
from jaxrl.ops.transcript.rules import Call, Unsuitable

# Costs are in NumPy calls on tiny arrays, of about a microsecond. Above the budget, XLA is faster.
BUDGET = 80
_ELEMENTS_PER_CALL, _PRODUCTS_PER_CALL = 2_000, 10_000
_ALIGNMENT = 64  # bytes; so that no library's rounding can depend on where an array lies
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_DTYPES = {"bool", "float32", "int32", "uint8", "uint32"}


class _Changes(enum.IntEnum):
    NEVER = 0
    ON_BIND = 1
    ON_CALL = 2


class _Slot(NamedTuple):
    array: np.ndarray
    changes: _Changes


_Lazy = Callable[[], _Slot]  # transcribes what the slot needs, the first time that it is called


class _Stage:
    """The inputs to copy in, by their place among the leaves, and the calls that follow."""

    def __init__(self) -> None:
        self.inputs: list[tuple[int, np.ndarray]] = []
        self.calls: list[Call] = []

    def run(self, leaves: Sequence[Any]) -> None:
        for index, array in self.inputs:
            array[...] = leaves[index]
        for call in self.calls:
            call()


class Transcript:
    """`function(fixed, *varying)`. What depends on `fixed` alone is computed once, in `bind`."""

    def __init__(self, stages: Sequence[_Stage], results: Sequence[np.ndarray], trees: Any) -> None:
        constant, self._on_bind, self._on_call = stages
        fixed, varying, result = trees
        self._fixed, self._varying = fixed.flatten_up_to, varying.flatten_up_to
        self._results, self._nest = results, result.unflatten
        # XLA is silent about a NaN. NumPy keeps that setting in a context, which is cheap to enter.
        self._quietly = contextvars.Context().run
        self._quietly(np.seterr, all="ignore")
        self._quietly(constant.run, ())

    def bind(self, fixed: Any) -> Transcript:
        """This replaces the earlier binding."""
        self._quietly(self._on_bind.run, self._fixed(fixed))
        return self

    def __call__(self, *varying: Any) -> Any:
        self._quietly(self._on_call.run, self._varying(varying))
        return self._nest(map(np.ndarray.copy, self._results))


def transcribe(
    function: Callable[..., Any], fixed: Any, *varying: Any, budget: float = BUDGET
) -> Transcript | None:
    """For arguments of these shapes. None if a primitive has no rule, or a call costs too much."""
    closed, shapes = jax.make_jaxpr(lambda *all_: function(*all_), return_shape=True)(
        fixed, *varying
    )
    writer, avals, count = _Writer(budget), closed.in_avals, len(jax.tree.leaves(fixed))
    arguments = [
        functools.cache(functools.partial(writer.input, changes, index, aval))
        for changes, some in ((_Changes.ON_BIND, avals[:count]), (_Changes.ON_CALL, avals[count:]))
        for index, aval in enumerate(some)
    ]
    try:
        results = [result().array for result in writer.walk(closed, arguments)]
    except (Unsuitable, RecursionError):
        return None
    return Transcript(writer.stages, results, map(jax.tree.structure, (fixed, varying, shapes)))


class _Writer:
    def __init__(self, budget: float) -> None:
        self.stages, self._left = [_Stage() for _ in _Changes], budget

    def input(self, changes: _Changes, index: int, aval: Any) -> _Slot:
        slot = self._new(aval.shape, aval.dtype, changes)
        self.stages[changes].inputs.append((index, slot.array))
        return slot

    def walk(self, closed: Any, arguments: Sequence[_Lazy]) -> list[_Lazy]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, consts, strict=True):
            values[variable] = functools.partial(_constant, value, variable.aval)

        def read(atom: Any) -> _Lazy:
            if isinstance(atom, Literal):
                return functools.partial(_constant, atom.val, atom.aval)
            return values[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: JaxprEqn, operands: list[_Lazy]) -> list[_Lazy]:
        params = equation.params
        if equation.effects:
            raise Unsuitable
        if equation.primitive.name in _CALLS:
            return self.walk(params.get("jaxpr") or params["call_jaxpr"], operands)
        slots = functools.cache(lambda: self._primitive(equation, [each() for each in operands]))
        return [functools.partial(lambda i: slots()[i], i) for i in range(len(equation.outvars))]

    def _primitive(self, equation: JaxprEqn, operands: list[_Slot]) -> list[_Slot]:
        name, params, arrays = equation.primitive.name, equation.params, [x for x, _ in operands]
        aval: Any = equation.outvars[0].aval
        changes = max((slot.changes for slot in operands), default=_Changes.NEVER)
        if name in rules.VIEWS:
            return [_Slot(view, changes) for view in rules.VIEWS[name](params, *arrays)]
        if name == "reshape":
            return [self._reshaped(operands[0], params["dimensions"], aval.shape)]
        if name == "bitcast_convert_type" and aval.shape == arrays[0].shape:
            return [_Slot(arrays[0].view(_dtype(aval.dtype)), changes)]
        result = self._new(aval.shape, aval.dtype, changes)
        if name == "dot_general":
            calls = [self._product(params["dimension_numbers"], result, *operands)]
        elif name in rules.COMPUTED:
            calls = rules.COMPUTED[name](params, result.array, *arrays)
        else:
            raise Unsuitable
        self.stages[changes].calls += calls
        return [result]

    def _new(self, shape: Sequence[int], dtype: Any, changes: _Changes) -> _Slot:
        size, dtype = math.prod(shape), _dtype(dtype)
        self._spend(changes, 1 + size / _ELEMENTS_PER_CALL)
        memory = np.zeros(size * dtype.itemsize + _ALIGNMENT, np.uint8)
        return _Slot(np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT), changes)

    def _spend(self, changes: _Changes, cost: float) -> None:
        self._left -= cost * (changes == _Changes.ON_CALL)
        if self._left < 0:
            raise Unsuitable

    def _reshaped(self, slot: _Slot, order: Sequence[int] | None, shape: Sequence[int]) -> _Slot:
        source = slot.array if order is None else slot.array.transpose(order)
        if np.may_share_memory(view := source.reshape(shape), source):
            return _Slot(view, slot.changes)
        copy = self._new(shape, source.dtype, slot.changes)
        call = functools.partial(np.copyto, copy.array.reshape(source.shape), source)
        self.stages[slot.changes].calls.append(call)
        return copy

    def _product(self, axes: Any, result: _Slot, a: _Slot, b: _Slot) -> Call:
        (summed_a, summed_b), (shared_a, shared_b) = axes
        free_a = [i for i in range(a.array.ndim) if i not in (*summed_a, *shared_a)]
        free_b = [i for i in range(b.array.ndim) if i not in (*summed_b, *shared_b)]
        batch = [a.array.shape[i] for i in shared_a]

        def matrices(slot: _Slot, shared: Any, rows: Any, columns: Any) -> np.ndarray:
            sizes = [math.prod(slot.array.shape[i] for i in part) for part in (rows, columns)]
            return self._reshaped(slot, (*shared, *rows, *columns), (*batch, *sizes)).array

        x, y = matrices(a, shared_a, free_a, summed_a), matrices(b, shared_b, summed_b, free_b)
        if not x.dtype == y.dtype == result.array.dtype:
            raise Unsuitable
        self._spend(result.changes, x.size * y.shape[-1] / _PRODUCTS_PER_CALL)
        out = result.array.reshape(*x.shape[:-1], y.shape[-1])
        return (
            functools.partial(np.matmul, x, y, out) if batch else functools.partial(x.dot, y, out)
        )


def _dtype(dtype: Any) -> np.dtype:
    if str(dtype) not in _DTYPES:
        raise Unsuitable
    return np.dtype(dtype)


def _constant(value: Any, aval: Any) -> _Slot:
    dtype = _dtype(aval.dtype)
    return _Slot(np.array(value, dtype), _Changes.NEVER)
