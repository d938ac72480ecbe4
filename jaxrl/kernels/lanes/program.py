"""Trace a function to lanes, and run the lanes that some of its results need."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.kernels.errors import Unsupported
from jaxrl.kernels.lanes import interpreter, keys
from jaxrl.kernels.lanes.graph import Box, Lane
from jaxrl.kernels.lanes.operations import OPERATIONS

MOST_OPERATIONS = 8000  # beyond this a kernel spills its registers and takes minutes to compile
_THREEFRY_OPERATIONS = 100

Values = dict[Lane, Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Words:
    """An argument or result for one sample, as lanes in row-major order. A key takes two."""

    lanes: tuple[Lane, ...]
    shape: tuple[int, ...]
    dtype: Any


class Program(NamedTuple):
    """A traced function. Its pytrees have `Words` for leaves."""

    arguments: tuple[Any, ...]
    results: Any
    captured: list[Array]  # traced values that the function closed over
    captured_words: list[Words]


def one_of(tree: Any, leading: int = 0) -> Any:
    """The shapes and types in `tree` without their `leading` axes."""

    def example(x: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(aval.shape[leading:], aval.dtype, weak_type=aval.weak_type)

    return jax.tree.map(example, tree)


def trace(function: Callable, *examples: Any) -> Program:
    """Trace `function` on pytrees of `jax.ShapeDtypeStruct`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    arguments = [interpreter.fresh(x) for x in jax.tree.leaves(examples)]
    walk = interpreter.Interpreter()
    results = walk.run(closed, arguments)
    captured = [value for value, _ in walk.captured]
    return Program(
        _as_words(examples, arguments),
        _as_words(shapes, results),
        captured,
        _as_words(captured, [lanes for _, lanes in walk.captured]),
    )


def lanes_of(tree: Any) -> list[Lane]:
    return [lane for words in jax.tree.leaves(tree) for lane in words.lanes]


class Schedule:
    """The live lanes behind a pytree of results, in an order in which they can be computed."""

    def __init__(self, results: Any, subject: str) -> None:
        """Raise `Unsupported`, naming the function as `subject`, unless all of them can be."""
        self.order = _ancestors(lanes_of(results))
        self.reads = frozenset(lane for lane in self.order if lane.operation == "input")
        reasons = [lane.value for lane in self.order if lane.operation == "refused"]
        cost = sum(
            _THREEFRY_OPERATIONS if lane.operation == "threefry" else bool(lane.arguments)
            for lane in self.order
        )
        if cost > MOST_OPERATIONS:
            reasons.append(f"it takes {cost} scalar operations, and the limit is {MOST_OPERATIONS}")
        if reasons:
            raise Unsupported(f"{subject} cannot run in a kernel: {reasons[0]}")

    def run(self, inputs: Mapping[Lane, Array], shape: tuple[int, ...]) -> Values:
        """Every live lane as an array of `shape`, given inputs that broadcast to it."""
        values: Values = {}
        constants: dict[tuple[Any, bytes], Array] = {}
        for lane in self.order:
            if lane.operation == "input":
                values[lane] = jnp.broadcast_to(inputs[lane], shape)
            elif lane.known:
                name = lane.dtype, lane.value.tobytes()
                if name not in constants:
                    constants[name] = lax.full(shape, lane.value, lane.dtype)
                values[lane] = constants[name]
            else:
                arguments = (values[argument] for argument in lane.arguments)
                values[lane] = OPERATIONS[lane.operation](*arguments, *lane.static)
        return values


def _as_words(tree: Any, boxes: Iterable[Box]) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    words = (
        Words(tuple((keys.unwrap(x) if keys.is_key(leaf.dtype) else x).flat), x.shape, leaf.dtype)
        for leaf, x in zip(leaves, boxes, strict=True)
    )
    return jax.tree.unflatten(structure, words)


def _ancestors(results: list[Lane]) -> list[Lane]:
    """Depth first, so that values are used soon after they are made and registers come free."""
    ordered: dict[Lane, None] = {}
    pending = [(lane, False) for lane in reversed(results)]
    while pending:
        lane, ready = pending.pop()
        if ready:
            ordered[lane] = None
        elif lane not in ordered:
            pending.append((lane, True))
            pending.extend((argument, False) for argument in reversed(lane.arguments))
    return list(ordered)
