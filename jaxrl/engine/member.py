"""One member on JAX envs as pure functions, which callers may transform as they like."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.core.differentiation import differentiable, with_derivative
from jaxrl.core.rows import merge_axes
from jaxrl.engine import loop, stopping
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import HParams, KeyPurpose, Start, State, keys_for
from jaxrl.engine.status import MemberStats, Status, written
from jaxrl.learn.demonstrations import Demonstrations


class Setups(NamedTuple):
    """Two ways to compute the same iterations."""

    fast: TrainingSetup  # with the kernels that apply
    xla: TrainingSetup  # for derivatives


def init(
    setup: TrainingSetup, hparams: HParams, start: Start | None, data: Demonstrations | None
) -> State:
    """Make the first state."""
    # In turn even under vmap: batched orthogonal initialisers deadlock JAX 0.10 on a CPU.
    draw = jax.custom_batching.sequential_vmap(setup.regime.actor.init)
    weights = draw(keys_for(hparams.seed, 0, KeyPurpose.WEIGHTS)[0])
    weights = loop.first_weights(setup, hparams, weights, start, data)
    with differentiable():  # replay keeps the layout that it starts with
        state = loop.init(setup, hparams, weights)
    return _without_empty_carry(state)


def run(
    setups: Setups, state: State, hparams: HParams, data: Demonstrations | None, iterations: int
) -> tuple[State, dict[str, Array]]:
    """Run some iterations, and return the metrics of each, `[iterations]`.

    A member that has stopped stays as it is.
    """
    fast, xla = setups.fast, dataclasses.replace(setups.xla, block_length=1)
    if not fast.stages.block:  # a kernel is checked for its own length of block
        fast = dataclasses.replace(fast, block_length=min(fast.block_length, iterations))
    functions = (functools.partial(_run, setup, iterations) for setup in (fast, xla))
    return with_derivative(*functions)(state, hparams, data)


def _run(
    setup: TrainingSetup,
    iterations: int,
    state: State,
    hparams: HParams,
    data: Demonstrations | None,
) -> tuple[State, dict[str, Array]]:
    setup, until = setup.given(hparams, data), state.iteration + iterations
    if state.envs.carry is None:
        carry = jnp.zeros((len(state.envs.first), 0))
        state = state._replace(envs=state.envs._replace(carry=carry))

    def log(state: State, tally: loop.Tally) -> tuple[State, dict[str, Array]]:
        """Count one iteration, in a log window of its own."""
        state = state._replace(window=written(state.window))
        state = loop.count(setup, state, jax.tree.map(lambda x: x[None], tally))
        code = stopping.stop_code(state, hparams.limits, setup.watch_return)
        status = Status.of(*jax.tree.map(lambda x: x[None], (state, code)))
        metrics = MemberStats.of(setup.names, status, jnp).by_name(jnp)
        return state, {name: x[0] for name, x in metrics.items()}

    def block(state: State, _: Any) -> tuple[State, dict[str, Array]]:
        inputs = loop.begin(setup, state, hparams, loop.upcoming(setup, state, hparams, until))
        planned = loop.plan(setup, state, inputs)
        state, tally, _ = loop.run_block(setup, state, hparams.limits, planned)
        large: dict[str, Any] = {
            k: getattr(state, k) for k in ("learner", "memory", "envs", "past")
        }
        tally = jax.tree.map(lambda x: x[:iterations], tally)
        absent: dict[str, Any] = dict.fromkeys(large)
        counted, metrics = lax.scan(log, state._replace(**absent), tally)
        return counted._replace(**large), metrics

    state, metrics = lax.scan(block, state, None, -(-iterations // setup.block_length))
    return _without_empty_carry(state), jax.tree.map(lambda x: x[:iterations], merge_axes(metrics))


def _without_empty_carry(state: State) -> State:
    """An empty operand of `shard_map` crashes JAX 0.11."""
    carry: Any = state.envs.carry if state.envs.carry.size else None
    return state._replace(envs=state.envs._replace(carry=carry))
