"""An actor's network in the form that kernels take, and the Triton kernels on it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import kernels
from jaxrl.core.types import Settings, Weights
from jaxrl.learning.actor import NetworkActor, flatten_params
from jaxrl.learning.agent import Terms
from jaxrl.learning.updates import Objective
from jaxrl.networks.torsos import flatten
from jaxrl.ops.rows import merge_axes


def towers_of(actor: NetworkActor, params: Any) -> tuple[tuple[kernels.Tower, ...], dict[str, Any]]:
    """The acting network's towers, and its outputs that are parameters themselves."""
    config, params = actor.network.config, actor.by_network(params)[actor.acting]
    if config.torso != "mlp" or actor.carry_size or config.head_hidden:
        raise kernels.Unsupported(
            "this kernel takes an MLP with no core and no network.head_hidden"
        )

    if config.dtype != "float32":
        raise kernels.Unsupported(f"this kernel has its own precision, not {config.dtype}")
    if config.is_asymmetric or config.actor_inputs:
        raise kernels.Unsupported("this kernel takes towers of one size that read every input")

    def layer(tower: Any, name: str) -> kernels.Layer:
        norm = tower.get(f"{name}_norm", {})
        return kernels.Layer(
            tower[name]["kernel"], tower[name]["bias"], norm.get("scale"), norm.get("bias")
        )

    towers = tuple(
        kernels.Tower(
            tuple(layer(params[name], f"hidden_{i}") for i in range(len(config.hidden))),
            {head: layer(params[name], head) for head in heads},
        )
        for name, heads in actor.network.towers.items()
    )
    return towers, {name: params[name] for name in params if name not in actor.network.towers}


def gradient(
    actor: NetworkActor, loss: Callable[..., Any], weights: Weights, objective: Objective
) -> tuple[Array, Terms]:
    """`BoundUpdate.gradient` as one kernel."""
    params, shape = actor.params(weights.flat), objective.weight.shape
    towers, free = towers_of(actor, params)
    obs, samples, weight = merge_axes((objective.batch.obs, objective.samples, objective.weight))
    x, activation = flatten(actor.features(weights, obs)), actor.network.config.activation
    gradients, terms = kernels.mlp_gradient(
        towers, free, activation, x, loss, samples, objective.settings, weight
    )
    leaves, tree = jax.tree.flatten(params)
    positions = jax.tree.leaves(towers_of(actor, jax.tree.unflatten(tree, range(len(leaves)))))
    by_position = dict(zip(positions, jax.tree.leaves(gradients), strict=True))
    return flatten_params(by_position), {name: x.reshape(shape) for name, x in terms.items()}


def rollout(
    actor: NetworkActor,
    step: Callable[..., Any],
    weights: Weights,
    runners: Any,
    draws: Any,
    settings: Settings,
) -> Any:
    """The step loop as one kernel. `step(runner, outputs, draw, settings)` is that of one env."""
    towers, free = towers_of(actor, actor.params(weights.flat))

    def features(runner: Any, constants: Any) -> Array:
        parts = actor.features(weights._replace(observations=constants[1]), runner.obs)
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(parts)])

    def advance(runner: Any, outputs: Any, draw: Any, constants: Any) -> Any:
        return step(runner, outputs, draw, constants[0])

    constants, activation = (settings, weights.observations), actor.network.config.activation
    return kernels.rollout(
        towers[0], free, activation, features, advance, runners, draws, constants
    )
