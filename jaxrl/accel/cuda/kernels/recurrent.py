"""The time loops of a recurrent cell, forward and backward, each as one launch (`src/core.cu`).

Axes: `L` steps, `B` sequences, `G` gates and `H` units. A cell's third argument is
`state[0] @ weights[g]` for each gate.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.accel.cuda.kernels.assembly import Kernel
from jaxrl.accel.cuda.kernels.devices import TargetGPU
from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.network import Arrays, Cell, blocks

_WIDEST, _MOST_GATES = 128, 4  # the weights then fill half of the registers
_SEQUENCES_IN_A_BLOCK = 8
_HELD_TILES = 16  # of a warp's weights, which leave it enough of 128 registers for the rest


def recurrent_forward(
    gpu: TargetGPU, cell: Cell, weights: Array, from_input: Arrays, keep: Array, start: Arrays
) -> Arrays:
    """The state `[L, B, H]` after each step, from `start` `[B, H]` and `from_input` `[L, B, H]`.

    `weights` is `[G, H, H]`. Before step `t` the state is multiplied by `keep[t]`, of `[L, B]`.
    """
    kernel = Kernel("core_forward", "tiles.cuh", "core.cu")
    add_cell(kernel, cell, len(start), len(weights), len(weights))
    return _launch(kernel, gpu, weights, keep, False, start=start, from_input=from_input)


def recurrent_backward(
    gpu: TargetGPU,
    cell: Cell,
    weights: Array,
    from_input: Arrays,
    from_state: Arrays,
    before: Arrays,
    keep: Array,
    cotangent: Arrays,
) -> Arrays:
    """The whole cotangent of the state after each step: its own, and that of later steps.

    `before` is each step's incoming state after `keep`. Every tuple holds arrays `[L, B, H]`.
    """

    def pull_back(state: Arrays, driven: Arrays, recurred: Arrays, total: Arrays) -> Any:
        return jax.vjp(lambda s, r: tuple(cell(s, driven, r)), state, recurred)[1](total)

    kernel = Kernel("core_backward", "tiles.cuh", "core.cu")
    add_cell(kernel, pull_back, len(before), len(weights), len(weights), len(before))
    arrays = {"before": before, "from_input": from_input, "from_state": from_state}
    return _launch(kernel, gpu, weights, keep, True, **arrays, cotangent=cotangent)


def add_cell(kernel: Kernel, function: Callable, *lengths: int) -> None:
    """Translate one unit's step as `Cell`. Its arguments are tuples of these `lengths`."""
    examples = ((jax.ShapeDtypeStruct((), jnp.float32),) * length for length in lengths)
    results = kernel.function("Cell", "the recurrent cell", function, *examples).results
    if any(x.shape for x in jax.tree.leaves(results)):
        raise Unsupported("the recurrent cell must be elementwise in its arguments alone")


def _launch(
    kernel: Kernel, gpu: TargetGPU, weights: Array, keep: Array, backward: bool, **arrays: Arrays
) -> Arrays:
    """The first of the `arrays` is a state."""
    (gates, _, units), states = weights.shape, len(next(iter(arrays.values())))
    if units > _WIDEST:
        raise Unsupported(f"the recurrent kernels take up to {_WIDEST} units, not {units}")
    if gates > _MOST_GATES:
        raise Unsupported(f"the recurrent kernels take up to {_MOST_GATES} gates, not {gates}")
    if others := {str(x.dtype) for x in jax.tree.leaves((weights, keep, arrays))} - {"float32"}:
        raise Unsupported(f"the recurrent kernels take float32, not {min(others)}")
    (steps, sequences), warps = keep.shape, blocks(units, 16)
    kernel.define(STEPS=steps, SEQUENCES=sequences, BACKWARD=backward)
    kernel.define(UNITS=units, GATES=gates, STATES=states)
    # The caller has split them from one array, so XLA need not copy them.
    joined = {name: jnp.concatenate(parts, -1) for name, parts in arrays.items()}
    kernel.inputs(weights=weights, keep=keep, **joined)
    results = kernel.output("results", (steps, sequences, states * units))
    width, count = 16 * warps, blocks(sequences, _SEQUENCES_IN_A_BLOCK)
    each_sequence = 2 * (gates * width + 8) + 4 * warps

    def shared_bytes(held: int) -> int:
        return (
            max(gates - held, 1) * 2 * width * (width + 8) + _SEQUENCES_IN_A_BLOCK * each_sequence
        )

    # A block mostly waits for its own results. If there are more blocks than processors, it pays to
    # leave some weights in shared memory, so that two blocks fit into a processor's registers.
    held = min(gates, _HELD_TILES // warps)
    paired = count * gpu.members > gpu.processors and shared_bytes(held) <= gpu.halved.shared_bytes
    held = held if paired else gates
    kernel.define(HELD=held)
    kernel.launch(count, 32 * warps, shared_bytes(held), resident=1 + paired)
    return tuple(jnp.split(results(), states, -1))
