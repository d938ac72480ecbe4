"""The kernels that make targets: the network on a whole rollout, and the sum over time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxrl.accel.cuda.kernels.assembly import Kernel
from jaxrl.accel.cuda.kernels.devices import TargetGPU
from jaxrl.accel.cuda.kernels.narrow import NarrowLayout, is_narrow
from jaxrl.accel.cuda.kernels.network import FlatNetwork, blocks
from jaxrl.accel.cuda.kernels.translation import one_of
from jaxrl.accel.cuda.kernels.wide import WideLayout

_WARPS = 4
_THREADS = 32 * _WARPS
_MOST_ROUNDS = 8  # of rows in one block, over which it spreads the cost of loading the weights


def values(
    network: FlatNetwork,
    gpu: TargetGPU,
    weights: Array,
    features: Callable[[Any], Any],
    value: Callable[[dict[str, Array], Any], Array],
    obs: Any,
    next_obs: Any,
    wanted: Array,
    starts: Array,
    carry: Array,
) -> tuple[dict[str, Array], Array, Array]:
    """The outputs and `value(outputs, obs)` of each observation, and the values of successors.

    All have the leading axes of `wanted`. A successor that is not wanted has the value 0. A
    recurrent network reads each observation from its `carry`, or from zeros if an episode `starts`
    there, and the successor from the carry that follows.
    """
    count, one, narrow = wanted.size, one_of(obs, wanted.ndim), is_narrow(network)
    if narrow:
        kernel = Kernel("values", "tiles.cuh", "narrow.cuh", "values.cu")
    else:
        kernel = Kernel("wide_values", "tiles.cuh", "wide.cuh", "carry.cuh", "wide_values.cu")

    def assess(obs: Any, raw: Array) -> tuple[Array, dict[str, Array]]:
        return value(network.named(raw), obs), network.named(raw)

    arena = network.add_features(kernel, features, one, team=not narrow).array_bytes
    assessing = kernel.function("Assess", "the value", assess, one, network.raw_outputs)
    kernel.define(COUNT=count)
    kernel.inputs(wanted=wanted)
    kernel.table("obs", obs, wanted.ndim)
    kernel.table("next_obs", next_obs, wanted.ndim)
    results = kernel.new_table("results", assessing.results, *wanted.shape)
    next_values = kernel.output("next_values", wanted.shape)
    if narrow:
        _launch_narrow(kernel, NarrowLayout(network), gpu, weights, count)
    else:
        layout = WideLayout(network)
        layout.add_core(kernel)
        if network.recurrent:
            kernel.inputs(starts=starts, carry=carry)
            kernel.output("after", carry.shape)  # only those of wanted successors are written
        rows = layout.rows_for(gpu, count, arena)
        layout.launch(kernel, weights, blocks(count, rows), rows=rows, arena=arena)
    own_values, outputs = results()
    return outputs, own_values, next_values()


def _launch_narrow(
    kernel: Kernel, layout: NarrowLayout, gpu: TargetGPU, weights: Array, count: int
) -> None:
    rows = _THREADS * int(np.clip(count // (_THREADS * gpu.blocks_each), 1, _MOST_ROUNDS))
    layout.add_to(kernel, 2)
    kernel.define(BLOCK_ROWS=rows)
    kernel.inputs(weights=weights)
    towers = len(layout.network.towers) * layout.tower_bytes
    shared_bytes = gpu.fitting(towers + _WARPS * layout.workspace_bytes(32))
    kernel.launch(blocks(count, rows), _THREADS, shared_bytes)


def recurrence(decay: Array, values: Array, *, reverse: bool = False) -> Array:
    """`core.returns.recurrence` in one launch, for float32 arrays `[T, ...]`."""
    kernel, envs = Kernel("recurrence", "recurrence.cu"), math.prod(values.shape[1:])
    kernel.define(STEPS=len(values), ENVS=envs, REVERSE=reverse)
    kernel.inputs(decay=decay, values=values)
    out = kernel.output("out", values.shape)
    kernel.launch(blocks(envs, 32), 32)
    return out()
