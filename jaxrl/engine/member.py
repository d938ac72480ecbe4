"""One member on JAX envs as pure functions, which callers may transform as they like."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.differentiation import differentiable, with_derivative
from jaxrl.core.types import Weights
from jaxrl.engine import iteration, stopping
from jaxrl.engine.metrics import written
from jaxrl.engine.program import MemberStats, status_of
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import HParams, KeyPurpose, State, keys_for


class Setups(NamedTuple):
    """Two ways to compute the same iteration."""

    fast: TrainingSetup  # with the kernels that apply
    xla: TrainingSetup  # for derivatives


def init(setup: TrainingSetup, hparams: HParams, weights: Weights | None) -> State:
    """The first state, with random weights unless some are given."""
    if weights is None:
        # In turn even under vmap: batched orthogonal initialisers deadlock JAX 0.10 on a CPU.
        draw = jax.custom_batching.sequential_vmap(setup.regime.actor.init)
        weights = draw(keys_for(hparams.seed, 0, KeyPurpose.WEIGHTS)[0])
    with differentiable():  # replay keeps the layout that it starts with
        state = iteration.init(setup, hparams, weights)
    return _without_empty_carry(state)


def step(setups: Setups, state: State, hparams: HParams) -> tuple[State, dict[str, Array]]:
    """One iteration and its metrics, as scalars. A member that has stopped stays as it is."""
    return with_derivative(*(functools.partial(_step, setup) for setup in setups))(state, hparams)


def _step(setup: TrainingSetup, state: State, hparams: HParams) -> tuple[State, dict[str, Array]]:
    if state.envs.carry is None:
        state = state._replace(envs=state.envs._replace(carry=jnp.zeros((setup.num_envs, 0))))
    state = state._replace(window=written(state.window))
    active = iteration.is_active(setup, state, hparams, state.iteration + 1)
    state, _ = iteration.iterate(setup, state, hparams, active)
    code = stopping.stop_code(state, hparams.limits, setup.watch_return)
    status = status_of(*jax.tree.map(lambda x: x[None], (state, code)))
    metrics = MemberStats.of(setup, status, jnp).by_name(jnp)
    return _without_empty_carry(state), {name: x[0] for name, x in metrics.items()}


def _without_empty_carry(state: State) -> State:
    """An empty operand of `shard_map` crashes JAX 0.11."""
    carry: Any = state.envs.carry if state.envs.carry.size else None
    return state._replace(envs=state.envs._replace(carry=carry))
