"""GRU and LSTM cores with only the recurrence inside the time loop.

The input projection and the weight gradients are one product each over all steps. Axes: `G` gates,
`H` units. A state is `(h,)` or `(h, c)`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.accel.cpu import product
from jaxrl.core.differentiation import is_differentiable

Arrays = tuple[Array, ...]
Cell = Callable[[Arrays, Arrays, Arrays], Arrays]


def gru(state: Arrays, from_input: Arrays, from_state: Arrays) -> Arrays:
    reset, update = (nn.sigmoid(from_input[g] + from_state[g]) for g in range(2))
    return ((1 - update) * jnp.tanh(from_input[2] + reset * from_state[2]) + update * state[0],)


def lstm(state: Arrays, from_input: Arrays, from_state: Arrays) -> Arrays:
    write, keep, new, show = (a + b for a, b in zip(from_input, from_state, strict=True))
    memory = nn.sigmoid(keep) * state[1] + nn.sigmoid(write) * jnp.tanh(new)
    return nn.sigmoid(show) * jnp.tanh(memory), memory


class CellType(NamedTuple):
    cell: Cell
    states: int
    biases: tuple[float, ...]  # each gate's first bias; a positive one keeps the state longer


KINDS = {"gru": CellType(gru, 1, (0.0, 1.0, 0.0)), "lstm": CellType(lstm, 2, (0.0, 1.0, 0.0, 0.0))}


def _side_by_side(weights: Array) -> Array:
    return jnp.concatenate(list(weights), -1)  # [G, I, H] to [I, G * H]


def _gates(x: Array, weights: Array, count: int) -> Arrays:
    return tuple(jnp.split(product(x, weights), count, -1))


def scan_forward(
    cell: Cell, weights: Array, from_input: Arrays, keep: Array, start: Arrays
) -> Arrays:
    """The state after each step, `[L, B, H]`."""
    joined = _side_by_side(weights)

    def step(state: Arrays, inputs: tuple[Arrays, Array]) -> tuple[Arrays, Arrays]:
        state = tuple(part * inputs[1][:, None] for part in state)
        state = cell(state, inputs[0], _gates(state[0], joined, len(weights)))
        return state, state

    return lax.scan(step, start, (from_input, keep))[1]


def scan_backward(
    cell: Cell,
    weights: Array,
    from_input: Arrays,
    from_state: Arrays,
    before: Arrays,
    keep: Array,
    cotangent: Arrays,
) -> Arrays:
    """The whole cotangent of the state after each step: its own, and that of later steps."""
    joined = _side_by_side(weights).T

    def step(later: Arrays, inputs: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
        *arguments, keep, own = inputs
        total = jax.tree.map(jnp.add, later, own)
        direct, _, by_gates = jax.vjp(cell, *arguments)[1](total)
        earlier = (direct[0] + product(jnp.concatenate(by_gates, -1), joined), *direct[1:])
        return tuple(part * keep[:, None] for part in earlier), total

    last = tuple(jnp.zeros_like(part[0]) for part in cotangent)
    return lax.scan(step, last, (before, from_input, from_state, keep, cotangent), reverse=True)[1]


class TimeLoops(NamedTuple):
    """The two time loops, which a kernel may replace."""

    forward: Callable[..., Arrays] = scan_forward
    backward: Callable[..., Arrays] = scan_backward


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def unroll(
    loops: TimeLoops, cell: Cell, weights: Array, from_input: Arrays, keep: Array, start: Arrays
) -> Arrays:
    return loops.forward(cell, weights, from_input, keep, start)


def _unroll_forward(loops: TimeLoops, cell: Cell, *arguments: Any) -> tuple[Arrays, Any]:
    states = loops.forward(cell, *arguments)
    return states, (*arguments, states)


def _unroll_backward(
    loops: TimeLoops, cell: Cell, saved: Any, cotangent: Arrays
) -> tuple[Any, ...]:
    weights, from_input, keep, start, states = saved

    def all_steps(weights: Array, from_input: Arrays, start: Arrays) -> tuple[Arrays, Any]:
        pairs = zip(start, states, strict=True)
        before = tuple(jnp.concatenate([a[None], b[:-1]]) * keep[..., None] for a, b in pairs)
        from_state = _gates(before[0], _side_by_side(weights), len(weights))
        return cell(before, from_input, from_state), (from_state, before)

    # Given the states, the steps are independent, and one batched pull-back serves them all.
    _, pull_back, (from_state, before) = jax.vjp(
        all_steps, weights, from_input, start, has_aux=True
    )
    total = loops.backward(cell, weights, from_input, from_state, before, keep, cotangent)
    by_weights, by_input, by_start = pull_back(total)
    return by_weights, by_input, jnp.zeros_like(keep), by_start


unroll.defvjp(_unroll_forward, _unroll_backward)


def _orthogonal_gates(key: Array, count: int, size: int) -> Array:
    # One gate at a time: a batched QR can deadlock the CPU back end of JAX 0.10.
    keys = jax.random.split(key, count)
    return lax.map(lambda key: nn.initializers.orthogonal()(key, (size, size)), keys)


class Core(nn.Module):
    kind: str
    size: int
    loops: TimeLoops

    @nn.compact
    def __call__(self, x: Array, first: Array, carry: Array) -> tuple[Array, Array]:
        """`x` is `[L, B, I]`, `carry` `[B, C]`. Returns each step's output and carry."""
        cell, states, biases = KINDS[self.kind]
        gates = len(biases)
        projection = nn.Dense(
            gates * self.size,
            bias_init=lambda *_: jnp.repeat(jnp.array(biases), self.size),
            name="input",
        )
        weights = self.param("recurrent", _orthogonal_gates, gates, self.size)
        from_input = tuple(jnp.split(projection(x), gates, -1))
        keep, start = 1.0 - first, tuple(jnp.split(carry, states, -1))
        if len(x) == 1:
            before = tuple(part * keep[..., None] for part in start)
            after = cell(before, from_input, _gates(before[0], _side_by_side(weights), gates))
        elif is_differentiable():  # forward mode cannot pass a custom backward pass
            after = self.loops.forward(cell, weights, from_input, keep, start)
        else:
            after = unroll(self.loops, cell, weights, from_input, keep, start)
        return after[0], jnp.concatenate(after, -1)
