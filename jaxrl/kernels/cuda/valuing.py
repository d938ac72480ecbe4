"""The values kernel: the network on a whole rollout. And the sum over time that makes returns."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxrl.kernels.cuda.assembly import Kernel
from jaxrl.kernels.cuda.network import MLP, blocks
from jaxrl.kernels.devices import Target
from jaxrl.kernels.translation import one_of

_WARPS = 4
_THREADS = 32 * _WARPS
_MOST_ROUNDS = 8  # of rows in one block, over which it spreads the cost of loading the weights


def values(
    network: MLP,
    target: Target,
    weights: Array,
    features: Callable[[Any], Any],
    value: Callable[[dict[str, Array], Any], Array],
    obs: Any,
    next_obs: Any,
    wanted: Array,
) -> tuple[dict[str, Array], Array, Array]:
    """The outputs and `value(outputs, obs)` of each observation, and the values of successors.

    All have the leading axes of `wanted`. A successor that is not wanted has the value 0.
    """
    count, one = wanted.size, one_of(obs, wanted.ndim)
    kernel = Kernel("values", "mlp.cuh", "values.cu")
    network.add_to(kernel, 2)
    rounds = np.clip(count // (_THREADS * target.blocks_each), 1, _MOST_ROUNDS)
    kernel.define(COUNT=count, BLOCK_ROWS=_THREADS * rounds)

    def assess(obs: Any, raw: Array) -> tuple[Array, dict[str, Array]]:
        return value(network.named(raw), obs), network.named(raw)

    kernel.function(
        "Features", "the observation", lambda obs: network.flat_features(features(obs)), one
    )
    assessing = kernel.function("Assess", "the value", assess, one, network.raw_outputs)
    kernel.inputs(weights=weights, wanted=wanted)
    kernel.table("obs", obs, wanted.ndim)
    kernel.table("next_obs", next_obs, wanted.ndim)
    results = kernel.new_table("results", assessing.results, *wanted.shape)
    next_values = kernel.output("next_values", wanted.shape)
    towers = len(network.towers) * network.tower_bytes
    shared_bytes = target.fitting(towers + _WARPS * network.workspace_bytes(32))
    kernel.launch(blocks(count, int(_THREADS * rounds)), _THREADS, shared_bytes)
    own_values, outputs = results()
    return outputs, own_values, next_values()


def recurrence(decay: Array, values: Array, *, reverse: bool = False) -> Array:
    """`ops.returns.recurrence` in one launch, for float32 arrays `[T, ...]`."""
    kernel, envs = Kernel("recurrence", "recurrence.cu"), math.prod(values.shape[1:])
    kernel.define(STEPS=len(values), ENVS=envs, REVERSE=reverse)
    kernel.inputs(decay=decay, values=values)
    out = kernel.output("out", values.shape)
    kernel.launch(blocks(envs, 32), 32)
    return out()
