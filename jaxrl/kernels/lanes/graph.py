"""Lanes: the nodes of a graph of scalar operations, and NumPy object arrays of them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

Box = np.ndarray
"""An array of the traced function, with a `Lane` or a `Key` for each element."""

BOOL, INT, WORD = np.dtype(bool), np.dtype(np.int32), np.dtype(np.uint32)
_PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite"}

# Enough to resolve constant indices and masks. The compiler folds the rest.
_FOLDED: dict[str, Callable] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True)
class Lane:
    """One scalar of the traced function."""

    operation: str  # a name in OPERATIONS, or "input", "constant" or "refused"
    dtype: np.dtype
    arguments: tuple["Lane", ...] = ()
    static: tuple[Any, ...] = ()

    @property
    def known(self) -> bool:
        return self.operation == "constant"

    @property
    def value(self) -> Any:
        return self.static[0]


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    """One typed threefry key."""

    words: tuple[Lane, ...]


class Call(NamedTuple):
    """What a rule is told about its equation, besides the operands."""

    params: dict[str, Any]
    shape: tuple[int, ...]  # of the first result
    dtype: Any


def constant(value: Any, dtype: Any) -> Lane:
    return Lane("constant", np.dtype(dtype), static=(np.dtype(dtype).type(value),))


def refused(reason: str) -> Lane:
    """A lane that cannot be computed. That is an error only if a result turns out to need it."""
    return Lane("refused", WORD, static=(reason,))


def apply(operation: str, *arguments: Lane, static: tuple[Any, ...] = ()) -> Lane:
    """An operation whose result is a boolean or has the type of its first argument."""
    dtype = BOOL if operation in _PREDICATES else arguments[0].dtype
    if operation in _FOLDED and all(lane.known for lane in arguments):
        with np.errstate(all="ignore"):
            return constant(_FOLDED[operation](*(lane.value for lane in arguments)), dtype)
    return Lane(operation, dtype, arguments, static)


def convert(lane: Lane, dtype: Any) -> Lane:
    dtype = np.dtype(dtype)
    if lane.dtype == dtype:
        return lane
    # NumPy and XLA disagree about floats that no integer can hold.
    if lane.known and lane.dtype.kind != "f":
        return constant(lane.value.astype(dtype), dtype)
    return Lane("convert", dtype, (lane,), (dtype,))


def select(condition: Lane, yes: Any, no: Any) -> Any:
    """Choose between two lanes, or between two keys."""
    if condition.known or yes is no:
        return yes if yes is no or condition.value else no
    if isinstance(yes, Key):
        return Key(tuple(map(functools.partial(select, condition), yes.words, no.words)))
    return Lane("select", yes.dtype, (condition, yes, no))


def equals(lane: Lane, number: int) -> Lane:
    return apply("eq", convert(lane, INT), constant(number, INT))


def choose(which: Lane, *cases: Any) -> Any:
    """The case numbered `which`, a boolean or an integer."""
    if which.dtype == BOOL:
        return select(which, cases[-1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = select(equals(which, number), case, chosen)
    return chosen


def all_of(conditions: Iterable[Lane]) -> Lane:
    unknown = []
    for condition in conditions:
        if not condition.known:
            unknown.append(condition)
        elif not condition.value:
            return condition
    return fold("and", unknown) if unknown else constant(True, BOOL)


def fold(operation: str, lanes: Iterable[Lane]) -> Lane:
    return functools.reduce(functools.partial(apply, operation), lanes)


def box(elements: Iterable[Any], shape: tuple[int, ...] = ()) -> Box:
    return np.fromiter(elements, object, math.prod(shape)).reshape(shape)


def each(function: Callable, *operands: Any) -> Box:
    """Apply `function` element by element, with broadcasting."""
    together = np.broadcast(*operands)
    return box((function(*elements) for elements in together), together.shape)
