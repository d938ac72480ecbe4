"""The rollout kernel: the policy and the env's own step, for all steps in one launch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxrl.kernels import lanes
from jaxrl.kernels.acting import STEP, check_state
from jaxrl.kernels.cuda.assembly import Kernel
from jaxrl.kernels.cuda.network import MLP, blocks

_ENVS_IN_A_WARP = 16


def rollout(
    network: MLP,
    weights: Array,
    features: Callable[[Any], Any],
    step: Callable[[Any, dict[str, Array], Any], tuple[Any, Any]],
    state: Any,
    draws: Any,
) -> tuple[Any, Any]:
    """Scan `state` `[N, ...]` over `draws` `[T, N, ...]`. Returns the last state and the records.

    For each env and step, `state, record = step(state, outputs, draw)`, where `outputs` are those
    of the network's first tower on `features(state)`.
    """
    policy = dataclasses.replace(network, towers=network.towers[:1])
    steps, envs = jax.tree.leaves(draws)[0].shape[:2]
    kernel, one_env = Kernel("rollout", "mlp.cuh", "rollout.cu"), lanes.one_of(state, 1)
    policy.add_to(kernel, 1)
    kernel.define(STEPS=steps, ENVS=envs)
    kernel.function(
        "Features", "the observation", lambda state: policy.flat_features(features(state)), one_env
    )
    translated = kernel.function(
        "Step",
        STEP,
        lambda state, raw, draw: step(state, policy.named(raw), draw),
        one_env,
        policy.raw_outputs,
        lanes.one_of(draws, 2),
    )
    (before, _, draw), (after, record) = translated.arguments, translated.results
    check_state(before, after)
    kernel.inputs(weights=weights)
    kernel.packed("draws", draw, (steps, envs), draws, translated.reads)
    last = kernel.table("envs", before, (envs,), state, written=True)
    records = kernel.table("records", record, (steps, envs), written=True)
    shared_bytes = policy.tower_bytes + policy.workspace_bytes(_ENVS_IN_A_WARP)
    kernel.launch(blocks(envs, _ENVS_IN_A_WARP), 32, shared_bytes)
    return last(), records()
