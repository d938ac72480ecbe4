"""An actor's network in the form that kernels take, and the kernels in place of its loops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.accel.cuda import kernels
from jaxrl.core.rows import merge_axes
from jaxrl.core.types import Outputs, Rollout, Settings, Weights
from jaxrl.engine.collector import Info
from jaxrl.engine.jax_collector import JaxCollector, RandomDraws, RunnerState, step_env
from jaxrl.learn.actor import Actor
from jaxrl.learn.agent import Terms
from jaxrl.learn.epochs.values import Valuation, Values, has_own_successor
from jaxrl.learn.updates import Objective
from jaxrl.networks.cores import KINDS


def flat_network(actor: Actor) -> kernels.FlatNetwork:
    """Where each layer of the acting network lies in the flat weights; or raise `Unsupported`."""
    model, size = actor.network, actor.weight_shapes.flat.size
    config = model.config
    if config.torso != "mlp" or model.custom.torso is not None:
        raise kernels.Unsupported("this kernel takes only the mlp torso")
    if model.custom.cell is not None:
        raise kernels.Unsupported("this kernel takes gru and lstm, not a cell of your own")
    if model.inputs or not model.heads:
        raise kernels.Unsupported("this kernel takes a network from observations alone to heads")
    if actor.carry_size != model.carry_size:
        raise kernels.Unsupported("this kernel takes a core only in the network that acts")
    if config.dtype != "float32":
        raise kernels.Unsupported(f"this kernel has its own precision, not {config.dtype}")
    if config.is_asymmetric or config.actor_inputs:
        raise kernels.Unsupported("this kernel takes towers of one size that read every input")
    params = actor.by_network(actor.params(np.arange(size)))[actor.acting]

    def layer(tower: Any, name: str) -> kernels.DenseLayer:
        dense, norm = tower[name], tower.get(f"{name}_norm", {})
        return kernels.DenseLayer(
            dense["kernel"], dense["bias"], norm.get("scale"), norm.get("bias")
        )

    def layers(tower: Any, name: str, widths: tuple[int, ...]) -> tuple[kernels.DenseLayer, ...]:
        return tuple(layer(tower, f"{name}_{i}") for i in range(len(widths)))

    def core(tower: Any) -> kernels.CoreLayers | None:
        if config.core == "none":
            return None
        kind, own = KINDS[config.core], tower["core"]
        return kernels.CoreLayers(kind.cell, kind.states, layer(own, "input"), own["recurrent"])

    towers = tuple(
        kernels.TowerLayers(
            layers(params[name], "hidden", config.hidden),
            core(params[name]),
            {
                head: (*layers(params[name], head, config.head_hidden), layer(params[name], head))
                for head in heads
            },
        )
        for name, heads in model.towers.items()
    )
    free = {name: params[name] for name in model.vectors}
    return kernels.FlatNetwork(towers, free, config.activation, size)


def rollout(
    gpu: kernels.TargetGPU,
    collector: JaxCollector,
    weights: Weights,
    runners: RunnerState,
    carry: Array,
    draws: RandomDraws,
    settings: Settings,
) -> tuple[RunnerState, Array, tuple[Rollout, Info]]:
    """`jax_collector.step_loop` as one kernel."""
    actor, episodes = collector.actor, bool(collector.episodes_per_env)
    assert isinstance(actor, Actor)
    step = functools.partial(step_env, collector.env, actor, episodes, settings=settings)
    loop = kernels.EnvLoop(
        lambda runner: actor.features(weights, runner.obs),
        step,
        lambda runner: (runner.first, runner.quota > 0),
    )
    played = kernels.rollout(flat_network(actor), gpu, weights.flat, loop, runners, carry, draws)
    steps, info = played.records
    return played.state, played.carry, (steps._replace(carry=played.carries), info)


def valuation(gpu: kernels.TargetGPU) -> Valuation:
    """`rollout_values` and `returns.recurrence` as a kernel each."""

    def values(actor: Actor, weights: Weights, rollout: Rollout) -> Values:
        features, apart = functools.partial(actor.features, weights), has_own_successor(rollout)
        observations = rollout.obs, rollout.next_obs, apart, rollout.first, rollout.carry
        outputs, value, successor = kernels.values(
            flat_network(actor), gpu, weights.flat, features, actor.value, *observations
        )
        return Values(outputs, value, jnp.where(apart, successor, jnp.roll(value, -1, 0)))

    return Valuation(values, kernels.recurrence)


def gradient(
    gpu: kernels.TargetGPU,
    actor: Actor,
    loss: Callable[..., Any],
    weights: Weights,
    objective: Objective,
) -> tuple[Array, Terms]:
    """`BoundUpdate.gradient` as one kernel, for a `loss` on outputs."""
    names: list[str] = []

    def weighted(outputs: Outputs, fields: Any, _: None) -> tuple[Array, list[Array]]:
        value, terms = loss(outputs, fields[0], objective.settings)
        names[:] = terms
        return fields[1] * value, list(terms.values())

    obs, fields = merge_axes((objective.batch.obs, (objective.samples, objective.weight)))
    samples = kernels.SampleTable(
        functools.partial(actor.features, weights), obs, fields, jnp.ones(fields[1].shape, bool)
    )
    flat, terms = kernels.gradient(flat_network(actor), gpu, weights.flat, samples, weighted)
    return flat, dict(zip(names, terms.T.reshape(-1, *objective.weight.shape), strict=True))
