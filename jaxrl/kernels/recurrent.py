"""The time loops of a recurrent cell, forward and backward, each as one kernel.

A block takes 16 sequences through every step, and reads the weights once. The cell is elementwise:
`cell(state, from_input, from_state) -> state` on tuples, with `from_state[g] = state[0] @
weights[g]`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.kernels import backend, lanes
from jaxrl.kernels.backend import Ref, Span, padded
from jaxrl.kernels.errors import Unsupported
from jaxrl.kernels.precision import Operand, narrow, narrow_rows, product

SEQUENCES = backend.SMALLEST_PRODUCT  # in a block
WIDEST, MOST_GATES = 128, 4  # going backward, the weights then fill half of the registers
_SHARED_FOR_TILES = 16 * 1024  # bytes

Arrays = tuple[Array, ...]
Cell = Callable[[Arrays, Arrays, Arrays], Arrays]


def recurrent_forward(
    cell: Cell, weights: Array, from_input: Arrays, keep: Array, start: Arrays
) -> Arrays:
    """The state [L, B, H] after each step, from `start` [B, H] and `from_input` [L, B, H].

    `weights` is [G, H, H]. Before step `t` the state is multiplied by `keep[t]`, of [L, B].
    """
    _check(weights, from_input, start)
    advance = _on_tiles(cell, len(start), len(from_input), len(weights))

    def recurrent_forward(block: tuple[Array], inputs: Any, after: Sequence[Ref]) -> None:
        weights, from_input, keep, start = inputs
        gates, tile = _load_gates(weights), _tile(block, weights)

        def step(t: Array, state: Arrays) -> Arrays:
            driven = _load(from_input, t, *tile)
            state = _kept(state, keep, t, tile[0])
            (hidden,) = narrow_rows(state[:1])
            state = advance(state, driven, tuple(product(hidden, gate) for gate in gates))
            state = _without_padding(state, weights)
            _store(after, state, t, *tile)
            return state

        lax.fori_loop(0, keep.shape[0], step, _load(start, *tile))

    inputs = weights, tuple(from_input), keep, tuple(start)
    return _launch(recurrent_forward, inputs, weights, keep, len(start))


def recurrent_backward(
    cell: Cell,
    weights: Array,
    from_input: Arrays,
    from_state: Arrays,
    before: Arrays,
    keep: Array,
    cotangent: Arrays,
) -> Arrays:
    """The total cotangent of the state after each step: its own, and that from all later steps.

    `before` is each step's incoming state after `keep`. Every tuple holds arrays [L, B, H].
    """
    _check(weights, from_input, from_state, before, cotangent)

    def pull_back(state: Arrays, driven: Arrays, recurred: Arrays, total: Arrays) -> Any:
        return jax.vjp(lambda s, r: tuple(cell(s, driven, r)), state, recurred)[1](total)

    retreat = _on_tiles(pull_back, len(before), len(from_input), len(weights), len(before))

    def recurrent_backward(block: tuple[Array], inputs: Any, totals: Sequence[Ref]) -> None:
        weights, keep, cotangent, *point = inputs
        gates, tile = _load_gates(weights), _tile(block, weights)

        def step(count: Array, later: Arrays) -> Arrays:
            t = keep.shape[0] - 1 - count
            total = tuple(map(jnp.add, later, _load(cotangent, t, *tile)))
            _store(totals, total, t, *tile)
            direct, by_gate = retreat(*(_load(refs, t, *tile) for refs in point), total)
            flows = zip(narrow_rows(_without_padding(by_gate, weights)), gates, strict=True)
            hidden = sum((product(flow, gate, (1, 1)) for flow, gate in flows), direct[0])
            return _kept((hidden, *direct[1:]), keep, t, tile[0])

        zeros = jnp.zeros([span.size for span in tile], jnp.float32)
        lax.fori_loop(0, keep.shape[0], step, (zeros,) * len(totals))

    inputs = weights, keep, *map(tuple, (cotangent, before, from_input, from_state))
    return _launch(recurrent_backward, inputs, weights, keep, len(before))


def _check(weights: Array, *arrays: Arrays) -> None:
    gates, _, width = weights.shape
    if width > WIDEST:
        raise Unsupported(f"the recurrent kernels take up to {WIDEST} units, not {width}")
    if gates > MOST_GATES:
        raise Unsupported(f"the recurrent kernels take up to {MOST_GATES} gates, not {gates}")
    if others := {str(x.dtype) for x in jax.tree.leaves((weights, arrays))} - {"float32"}:
        raise Unsupported(f"the recurrent kernels take float32, not {min(others)}")


def _on_tiles(function: Callable, *lengths: int) -> Callable:
    """An elementwise function of tuples of these lengths, ready for use inside a kernel."""
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    program = lanes.trace(function, *((scalar,) * length for length in lengths))
    if program.captured or any(words.shape for words in jax.tree.leaves(program.results)):
        raise Unsupported("the recurrent cell must be elementwise in its arguments alone")
    schedule = lanes.Schedule(program.results, "the recurrent cell")

    def run(*arguments: Arrays) -> Any:
        inputs = zip(lanes.lanes_of(program.arguments), jax.tree.leaves(arguments), strict=True)
        values = schedule.run(dict(inputs), arguments[0][0].shape)
        return jax.tree.map(lambda words: values[words.lanes[0]], program.results)

    return run


def _launch(kernel: Callable, inputs: Any, weights: Array, keep: Array, states: int) -> Arrays:
    gates, _, width = weights.shape
    shapes = (jax.ShapeDtypeStruct((*keep.shape, width), jnp.float32),) * states
    needs = backend.Resources(
        warps=padded(width) // backend.SMALLEST_PRODUCT,  # each takes 16 of the units
        shared_bytes=2 * gates * padded(width) ** 2 + _SHARED_FOR_TILES,
    )
    return backend.launch(kernel, inputs, shapes, (-(-keep.shape[1] // SEQUENCES),), needs)


def _tile(block: tuple[Array], weights: Ref) -> tuple[Span, Span]:
    return Span(block[0] * SEQUENCES, SEQUENCES), Span(0, padded(weights.shape[-1]))


def _load_gates(weights: Ref) -> list[Operand]:
    units = Span(0, padded(weights.shape[-1]))
    return [narrow(backend.load(weights, gate, units, units)) for gate in range(weights.shape[0])]


def _load(refs: Sequence[Ref], *index: backend.Index) -> Arrays:
    return tuple(backend.load(ref, *index) for ref in refs)


def _store(refs: Sequence[Ref], values: Arrays, *index: backend.Index) -> None:
    for ref, value in zip(refs, values, strict=True):
        backend.store(ref, value, *index)


def _kept(state: Arrays, keep: Ref, t: Array, rows: Span) -> Arrays:
    factor = backend.load(keep, t, rows).astype(jnp.float32)[:, None]
    return tuple(map(functools.partial(jnp.multiply, factor), state))


def _without_padding(tiles: Sequence[Array], weights: Ref) -> Arrays:
    """A cell need not map zeros to zero, and padding must not set a row's scale or make it NaN."""
    if weights.shape[-1] == tiles[0].shape[1]:
        return tuple(tiles)
    real = lax.broadcasted_iota(jnp.int32, tiles[0].shape, 1) < weights.shape[-1]
    return tuple(jnp.where(real, tile, 0) for tile in tiles)
