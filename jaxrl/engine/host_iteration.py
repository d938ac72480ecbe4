"""The compiled parts of an iteration on Python envs, for all members at once.

A call into XLA costs more than a step of a small env. So one call learns from a rollout, prepares
the next iteration and chooses its first actions, and it passes its many small arrays as few.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxrl.accel import cpu
from jaxrl.engine import host_collect, iteration
from jaxrl.engine.collect import IterationInputs
from jaxrl.engine.host_collect import Decision, RolloutFormat, Timestep
from jaxrl.engine.packing import PackedTree
from jaxrl.engine.population import for_each
from jaxrl.engine.setup import TrainingSetup
from jaxrl.engine.state import KEYS, HParams, State

# The state without replay, the next iteration's inputs, and the noise for all of its actions.
_Prepared = tuple[State, IterationInputs, Array]


class LoopState(NamedTuple):
    """What one iteration's call passes to the next."""

    packed: Any  # a PackedTree of the state without replay, and the next inputs and noise
    memory: Any  # replay, which is too large to pack


class FirstStep(NamedTuple):
    """What the host needs to start an iteration. An iteration of one step needs nothing more."""

    quota: Array  # [P * N] the steps, or whole episodes, that each env is to make
    decision: Decision


def begin(
    setup: TrainingSetup, state: State, hparams: HParams, until: Array
) -> tuple[PackedTree, PackedTree, FirstStep]:
    """Prepare the first of the iterations that take the members up to `until` `[P]`.

    Returns:
        The `packed` of a `LoopState`, the constants for `iterate`, and the first step.
    """
    prepared = _prepare(setup, state, hparams, until)
    return PackedTree.of(prepared), PackedTree.of((hparams, until)), _first_step(setup, prepared)


def act(setup: TrainingSetup, packed: PackedTree, obs: Any, time: Array, memory: Any) -> Decision:
    """Choose the actions of step `time` of the prepared iteration, as `host_collect.act` does."""
    return _act(setup, packed.unpack(), obs, time, memory)


def finish(
    setup: TrainingSetup, format: RolloutFormat, record: int, loop: LoopState, rollout: Array
) -> tuple[State, Any]:
    """Learn from a rollout that is given as bytes. See `iteration.finish` for `record`."""
    state, inputs, _ = loop.packed.unpack()
    steps, end = format.read(rollout)
    if setup.env.skips_steps:
        steps = host_collect.valid_first(steps)
    collected = host_collect.as_collected(state.envs, steps, end)
    inputs = inputs._replace(keys=jax.random.wrap_key_data(inputs.keys, impl=KEYS))
    member = functools.partial(iteration.finish, setup, record=record)
    return for_each(member, state._replace(memory=loop.memory), inputs, collected)


def iterate(
    setup: TrainingSetup,
    format: RolloutFormat,
    loop: LoopState,
    constants: PackedTree,
    rollout: Array,
) -> tuple[LoopState, FirstStep]:
    """`finish` one iteration and prepare the next."""
    state, _ = finish(setup, format, 0, loop, rollout)
    prepared = _prepare(setup, state, *constants.unpack())
    return LoopState(loop.packed.repack(prepared), state.memory), _first_step(setup, prepared)


def _prepare(setup: TrainingSetup, state: State, hparams: HParams, until: Array) -> _Prepared:
    def member(state: State, hparams: HParams, until: Array) -> tuple[IterationInputs, Array]:
        active = iteration.is_active(setup, state, hparams, until)
        inputs = iteration.begin(setup, state, hparams, active)
        noise = setup.regime.actor.noise(inputs.keys[0], (setup.steps, setup.num_envs))
        return inputs._replace(keys=jax.random.key_data(inputs.keys)), noise

    state = state._replace(memory=None)
    inputs, noise = for_each(member, state, hparams, until)
    return state, inputs, noise


def _act(setup: TrainingSetup, prepared: _Prepared, obs: Any, time: Any, memory: Any) -> Decision:
    state, inputs, noise = prepared
    return host_collect.act(setup, state.learner.weights, inputs.values, noise, obs, time, memory)


def _first_step(setup: TrainingSetup, prepared: _Prepared) -> FirstStep:
    def choose(prepared: _Prepared, active: Array) -> Decision:
        timestep = Timestep.of(prepared[0].envs)
        return _act(setup, prepared, timestep.obs, 0, timestep.memory(active))

    quota = prepared[1].quota.ravel()
    # Unfused, so that it rounds the same way in `begin` and in `iterate`.
    return FirstStep(quota, cpu.unfused(choose, prepared, quota > 0))
