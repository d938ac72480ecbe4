"""Transcribing a small JAX function into NumPy calls on arrays that are allocated once.

A call into XLA costs as much as several steps of a cheap Python env, and more than a small network.
"""

from __future__ import annotations

import contextvars
import enum
import functools
import io
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxrl.accel.cpu import numpy_rules
from jaxrl.accel.cpu.numpy_rules import NotTranscribable, Thunk
from jaxrl.accel.cpu.products import plain_products
from jaxrl.core.jaxprs import CALLS, OperandAxes, Scope, bodies

# Costs are in NumPy calls on tiny arrays, of about a microsecond. Above the budget, XLA is faster.
BUDGET = 80
_ELEMENTS_PER_CALL, _PRODUCTS_PER_CALL = 2_000, 10_000
_ALIGNMENT = 64  # bytes; so that no library's rounding can depend on where an array lies
_DTYPES = {"bool", "float32", "int32", "uint8", "uint32"}


class _Changes(enum.IntEnum):
    """When an array gets a new value."""

    NEVER = 0
    ON_BIND = 1
    ON_CALL = 2


class _Slot(NamedTuple):
    array: np.ndarray
    changes: _Changes


_Lazy = Callable[[], _Slot]  # transcribes what the slot needs, the first time that it is called


class _Stage:
    """The work done at one of the times in `_Changes`: copying inputs in, then calling NumPy."""

    def __init__(self) -> None:
        self.inputs: list[tuple[int, np.ndarray]] = []
        self.calls: list[Thunk] = []

    def run(self, leaves: Sequence[Any]) -> None:
        for index, array in self.inputs:
            array[...] = leaves[index]
        for call in self.calls:
            call()


class Transcript:
    """The NumPy form of `function(fixed, *varying)`. Call `bind(fixed)`, then call it.

    Whatever depends on `fixed` alone is computed only once, in `bind`.
    """

    def __init__(self, stages: Sequence[_Stage], results: Sequence[np.ndarray], trees: Any) -> None:
        constant, self._on_bind, self._on_call = stages
        self._parts = stages, results, trees
        fixed, varying, result = trees
        self._fixed, self._varying = fixed.flatten_up_to, varying.flatten_up_to
        self._results, self._nest = results, result.unflatten
        # XLA does not warn of a NaN, so NumPy must not either. Entering a context that holds this
        # setting is cheaper than `np.errstate`.
        self._quietly = contextvars.Context().run
        self._quietly(np.seterr, all="ignore")
        self._quietly(constant.run, ())

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _ViewPickler(file).dump(self._parts)
        return _unpickled, (file.getvalue(),)

    def bind(self, fixed: Any) -> Transcript:
        """Use `fixed` in the calls that follow, in place of any earlier one. Returns `self`."""
        self._quietly(self._on_bind.run, self._fixed(fixed))
        return self

    def __call__(self, *varying: Any) -> Any:
        self._quietly(self._on_call.run, self._varying(varying))
        return self._nest(map(np.ndarray.copy, self._results))


class _ViewPickler(cloudpickle.Pickler):
    """Keeps which arrays are views of one block of memory, and that block's alignment."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not np.ndarray:
            return super().reducer_override(obj)
        owner = obj
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner is obj:
            return _block, (
                obj.tobytes("A"),
                obj.ctypes.data % _ALIGNMENT,
                obj.shape,
                obj.dtype,
                obj.strides,
            )
        return _view, (
            owner,
            obj.shape,
            obj.dtype,
            obj.ctypes.data - owner.ctypes.data,
            obj.strides,
        )


def _block(data: bytes, misalignment: int, *form: Any) -> np.ndarray:
    memory = np.zeros(len(data) + _ALIGNMENT, np.uint8)
    start = (misalignment - memory.ctypes.data) % _ALIGNMENT
    memory[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return np.ndarray(form[0], form[1], memory, start, form[2])


def _view(owner: np.ndarray, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, owner.ravel("K"), offset, strides)


def _unpickled(data: bytes) -> Transcript:
    return Transcript(*pickle.loads(data))


def transcribe(
    function: Callable[..., Any], fixed: Any, *varying: Any, budget: float = BUDGET
) -> Transcript | None:
    """`function(fixed, *varying)` as NumPy calls, for arguments of these shapes and dtypes.

    Args:
        function: a JAX function of trees of arrays.
        fixed: the argument that stays the same over many calls, such as the weights.
        *varying: the arguments that change with each call.
        budget: the most that one call may cost, counted in NumPy calls on tiny arrays.

    Returns:
        None if the function is better left to XLA: its result needs a primitive or a dtype that
        has no rule, it has a side effect, or a call would cost more than `budget`.
    """
    with plain_products():
        # A new lambda, so that JAX does not reuse a trace in which the products were not plain.
        trace = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)
        closed, shapes = trace(fixed, *varying)
    writer, avals, count = _Writer(budget), closed.in_avals, len(jax.tree.leaves(fixed))
    arguments = [
        functools.cache(functools.partial(writer.input, changes, index, aval))
        for changes, some in ((_Changes.ON_BIND, avals[:count]), (_Changes.ON_CALL, avals[count:]))
        for index, aval in enumerate(some)
    ]
    try:
        results = [result().array for result in writer.walk(closed, arguments)]
    except (NotTranscribable, RecursionError):
        return None
    return Transcript(writer.stages, results, [*map(jax.tree.structure, (fixed, varying, shapes))])


class _Writer:
    """Records the NumPy calls for a jaxpr. It is lazy, so it skips what no result needs."""

    def __init__(self, budget: float) -> None:
        self.stages, self._left = [_Stage() for _ in _Changes], budget

    def input(self, changes: _Changes, index: int, aval: Any) -> _Slot:
        slot = self._new(aval.shape, aval.dtype, changes)
        self.stages[changes].inputs.append((index, slot.array))
        return slot

    def walk(self, closed: Any, arguments: Sequence[_Lazy]) -> list[_Lazy]:
        scope = Scope(closed, arguments, lambda *both: functools.partial(_constant, *both))
        return scope.run(scope.jaxpr.eqns, self._equation).read(scope.jaxpr.outvars)

    def _equation(self, equation: JaxprEqn, operands: list[_Lazy]) -> list[_Lazy]:
        if equation.effects:
            raise NotTranscribable
        if equation.primitive.name in CALLS:
            return self.walk(bodies(equation)[0], operands)
        slots = functools.cache(lambda: self._primitive(equation, [each() for each in operands]))
        return [functools.partial(lambda i: slots()[i], i) for i in range(len(equation.outvars))]

    def _primitive(self, equation: JaxprEqn, operands: list[_Slot]) -> list[_Slot]:
        name, params, arrays = equation.primitive.name, equation.params, [x for x, _ in operands]
        aval: Any = equation.outvars[0].aval
        changes = max((slot.changes for slot in operands), default=_Changes.NEVER)
        if name in numpy_rules.VIEWS:
            return [_Slot(view, changes) for view in numpy_rules.VIEWS[name](params, *arrays)]
        if name == "reshape":
            return [self._reshaped(operands[0], params["dimensions"], aval.shape)]
        if name == "bitcast_convert_type" and aval.shape == arrays[0].shape:
            return [_Slot(arrays[0].view(_dtype(aval.dtype)), changes)]
        result = self._new(aval.shape, aval.dtype, changes)
        if name == "dot_general":
            calls = [self._product(equation, result, *operands)]
        elif name in numpy_rules.COMPUTED:
            calls = numpy_rules.COMPUTED[name](params, result.array, *arrays)
        else:
            raise NotTranscribable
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
            raise NotTranscribable

    def _reshaped(self, slot: _Slot, order: Sequence[int] | None, shape: Sequence[int]) -> _Slot:
        source = slot.array if order is None else slot.array.transpose(order)
        if np.may_share_memory(view := source.reshape(shape), source):
            return _Slot(view, slot.changes)
        copy = self._new(shape, source.dtype, slot.changes)
        call = functools.partial(np.copyto, copy.array.reshape(source.shape), source)
        self.stages[slot.changes].calls.append(call)
        return copy

    def _product(self, equation: JaxprEqn, result: _Slot, a: _Slot, b: _Slot) -> Thunk:
        left, right = OperandAxes.of(equation)
        x = self._reshaped(a, *left.as_matrices(a.array.shape, left=True)).array
        y = self._reshaped(b, *right.as_matrices(b.array.shape, left=False)).array
        if not x.dtype == y.dtype == result.array.dtype:
            raise NotTranscribable
        self._spend(result.changes, x.size * y.shape[-1] / _PRODUCTS_PER_CALL)
        out = result.array.reshape(*x.shape[:-1], y.shape[-1])
        return (
            functools.partial(np.matmul, x, y, out)
            if x.ndim > 2
            else functools.partial(x.dot, y, out)
        )


def _dtype(dtype: Any) -> np.dtype:
    if str(dtype) not in _DTYPES:
        raise NotTranscribable
    return np.dtype(dtype)


def _constant(value: Any, aval: Any) -> _Slot:
    dtype = _dtype(aval.dtype)
    return _Slot(np.array(value, dtype), _Changes.NEVER)
