"""The rollout kernels: the policy and the env's own step, for all steps in one launch.

A small env with a small policy has a thread (`src/rollout.cu`). Any other has a warp, whose lanes
divide the work on its arrays (`src/wide_rollout.cu`).
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.accel.cuda.kernels import wide
from jaxrl.accel.cuda.kernels.assembly import Kernel
from jaxrl.accel.cuda.kernels.devices import TargetGPU
from jaxrl.accel.cuda.kernels.errors import Unsupported
from jaxrl.accel.cuda.kernels.narrow import NarrowLayout, is_narrow
from jaxrl.accel.cuda.kernels.network import FlatNetwork, blocks
from jaxrl.accel.cuda.kernels.translation import Translation, one_of, word_count

_ENVS_IN_A_WARP = 16
_WORDS_FOR_A_THREAD, _WORDS_FOR_A_WARP = 256, 2**13  # of an env's state
_STEP = "the environment's step"


class EnvLoop(NamedTuple):
    """What the step loop does with one env's state."""

    features: Callable[[Any], Any]  # gives the network's input
    step: Callable[[Any, dict[str, Array], Any], tuple[Any, Any]]  # see `rollout`
    flags: Any = None  # for a core, gives whether an episode starts and whether the env moves


class RolloutResult(NamedTuple):
    """The result of `T` steps of `N` envs."""

    state: Any  # [N, ...] after the last step
    carry: Array  # [N, C] likewise
    records: Any  # [T, N, ...]
    carries: Array  # [T, N, C] before each step


def rollout(
    network: FlatNetwork,
    gpu: TargetGPU,
    weights: Array,
    loop: EnvLoop,
    state: Any,
    carry: Array,
    draws: Any,
) -> RolloutResult:
    """Scan the envs' `state` `[N, ...]` and the network's `carry` over `draws` `[T, N, ...]`.

    For each env and step, `state, record = loop.step(state, outputs, draw)`. The `outputs` are
    those of the network's first tower.
    """
    if not network.recurrent:  # or the other towers have a carry to advance
        network = dataclasses.replace(network, towers=network.towers[:1])
    check_state(state)
    if is_narrow(network) and suits_a_thread(state):
        with contextlib.suppress(Unsupported):  # its step may still be too large for a thread
            return _by_threads(network, weights, loop, state, carry, draws)
    return _by_warps(network, gpu, weights, loop, state, carry, draws)


def check_state(state: Any) -> None:
    """Raise `Unsupported` if the envs' `state` `[N, ...]` is too large for any kernel."""
    if (words := word_count(one_of(state, 1))) > _WORDS_FOR_A_WARP:
        raise Unsupported(
            f"kernels take envs with states of up to {_WORDS_FOR_A_WARP:,} numbers, not {words:,}"
        )


def suits_a_thread(state: Any) -> bool:
    """Whether one thread can hold an env's part of the `state` `[N, ...]`."""
    return word_count(one_of(state, 1)) <= _WORDS_FOR_A_THREAD


def add_env(
    kernel: Kernel, network: FlatNetwork, loop: EnvLoop, state: Any, draws: Any, *, team: bool
) -> tuple[Translation, Translation]:
    """Translate an env's `Features` and `Step`."""
    steps, envs = jax.tree.leaves(draws)[0].shape[:2]
    kernel.define(STEPS=steps, ENVS=envs)
    features = network.add_features(kernel, loop.features, one_of(state, 1), team=team)
    step = kernel.function(
        "Step",
        _STEP,
        lambda state, raw, draw: loop.step(state, network.named(raw), draw),
        one_of(state, 1),
        network.raw_outputs,
        one_of(draws, 2),
        team=team,
        in_place=team,
    )
    before, after = (
        jax.tree.map(lambda x: f"{x.dtype}{x.shape}", tree)
        for tree in (one_of(state, 1), step.results[0])
    )
    if jax.tree.flatten(before) != jax.tree.flatten(after):
        raise Unsupported(f"{_STEP} changes the type of its state from {before} to {after}")
    return features, step


def _by_threads(
    network: FlatNetwork, weights: Array, loop: EnvLoop, state: Any, carry: Array, draws: Any
) -> RolloutResult:
    steps, envs = jax.tree.leaves(draws)[0].shape[:2]
    kernel = Kernel("rollout", "tiles.cuh", "narrow.cuh", "rollout.cu")
    layout = NarrowLayout(network)
    layout.add_to(kernel, 1)
    _, step = add_env(kernel, network, loop, state, draws, team=False)
    kernel.inputs(weights=weights)
    kernel.packed("draws", draws, 2, step.reads[2])
    last = kernel.table("envs", state, 1, written=True)
    records = kernel.new_table("records", step.results[1], steps, envs)
    shared_bytes = layout.tower_bytes + layout.workspace_bytes(_ENVS_IN_A_WARP)
    kernel.launch(blocks(envs, _ENVS_IN_A_WARP), 32, shared_bytes)
    return RolloutResult(last(), carry, records(), jnp.zeros((steps, *carry.shape)))


def _by_warps(
    network: FlatNetwork,
    gpu: TargetGPU,
    weights: Array,
    loop: EnvLoop,
    state: Any,
    carry: Array,
    draws: Any,
) -> RolloutResult:
    steps, envs = jax.tree.leaves(draws)[0].shape[:2]
    kernel = Kernel("wide_rollout", "tiles.cuh", "wide.cuh", "carry.cuh", "wide_rollout.cu")
    layout = wide.WideLayout(network)
    features, step = add_env(kernel, network, loop, state, draws, team=True)
    kernel.table("draws", draws, 2)
    last = kernel.table("envs", state, 1, written=True)
    records = kernel.new_table("records", step.results[1], steps, envs)
    layout.add_core(kernel)
    if network.recurrent:
        kernel.function("Flags", _STEP, loop.flags, one_of(state, 1))
        last_carry = kernel.in_place("carry", [carry])
        carries = kernel.output("carries", (steps, *carry.shape))

    # Every warp takes part in the products, so a block has eight even if it has fewer envs.
    arena = max(features.array_bytes, step.array_bytes)
    warps = wide.WARPS if envs > wide.WARPS // 2 else wide.WARPS // 2
    while warps > 1 and layout.shared_bytes(_ENVS_IN_A_WARP, warps, arena) > gpu.shared_bytes:
        warps //= 2
    gpu.fitting(layout.shared_bytes(_ENVS_IN_A_WARP, warps, arena))
    count = blocks(envs, warps)
    layout.launch(kernel, weights, count, rows=_ENVS_IN_A_WARP, arena=arena, warps=warps)
    if network.recurrent:
        return RolloutResult(last(), last_carry()[0], records(), carries())
    return RolloutResult(last(), carry, records(), jnp.zeros((steps, *carry.shape)))
