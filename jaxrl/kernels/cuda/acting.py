"""The rollout kernel: the policy and the env's own step, for all steps in one launch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxrl.kernels.cuda.assembly import Kernel
from jaxrl.kernels.cuda.network import MLP, blocks
from jaxrl.kernels.errors import Unsupported
from jaxrl.kernels.translation import one_of, word_count

_ENVS_IN_A_WARP = 16
_MOST_WORDS = 256
STEP = "the environment's step"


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
    kernel, one_env = Kernel("rollout", "mlp.cuh", "rollout.cu"), one_of(state, 1)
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
        one_of(draws, 2),
    )
    after, record = translated.results
    if (words := word_count(one_env)) > _MOST_WORDS:
        raise Unsupported(
            f"the rollout kernel takes states of up to {_MOST_WORDS} numbers, not {words}"
        )
    before, after = (jax.tree.map(lambda x: f"{x.dtype}{x.shape}", s) for s in (one_env, after))
    if jax.tree.flatten(before) != jax.tree.flatten(after):
        raise Unsupported(f"{STEP} changes the type of its state from {before} to {after}")
    kernel.inputs(weights=weights)
    kernel.packed("draws", draws, 2, translated.reads[2])
    last = kernel.table("envs", state, 1, written=True)
    records = kernel.new_table("records", record, steps, envs)
    shared_bytes = policy.tower_bytes + policy.workspace_bytes(_ENVS_IN_A_WARP)
    kernel.launch(blocks(envs, _ENVS_IN_A_WARP), 32, shared_bytes)
    return last(), records()
