"""The compiled parts of an iteration on Python envs, for all members at once.

A call into XLA costs more than a step of a small env. So one call learns from a rollout, prepares
the next iteration and chooses its first actions, and it passes its many small arrays as few.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxrl.accel import cpu
from jaxrl.core.control import for_each
from jaxrl.core.types import Minibatch
from jaxrl.engine import loop
from jaxrl.engine.collector import IterationInputs
from jaxrl.engine.python import collector
from jaxrl.engine.python.packing import PackedTree
from jaxrl.engine.python.stepping import Decision, RolloutFormat, Timestep
from jaxrl.engine.setup import TrainingSetup, plain
from jaxrl.engine.state import KEYS, HParams, State
from jaxrl.envs.protocol import env_params
from jaxrl.learn.demonstrations import Demonstrations

# The plain state without replay, the next iteration's inputs, the noise for all of its actions, and
# the numbers of any teacher.
_Prepared = tuple[State, IterationInputs, Array, Any]


class LoopState(NamedTuple):
    """What one iteration's call passes to the next."""

    packed: Any  # a PackedTree of the state without replay, and the next inputs and noise
    memory: Any  # replay, which is too large to pack


class FirstStep(NamedTuple):
    """What the host needs to start an iteration. An iteration of one step needs nothing more."""

    quota: Array  # [P * N] the steps, or whole episodes, that each env is to make
    decision: Decision
    params: dict[str, Array]  # [P] for each of the env's traced parameters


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
    """Choose the actions of step `time` of the prepared iteration, as `collector.act` does."""
    return _act(setup, packed.unpack(), obs, time, memory)


def finish(
    setup: TrainingSetup,
    format: RolloutFormat,
    record: int,
    before: LoopState,
    constants: PackedTree,
    rollout: Array,
    data: Demonstrations | None,
) -> tuple[State, Minibatch | None]:
    """Run a block of one on a rollout that is given as bytes. See `run_block` for `record`."""

    def member(state: State, hparams: HParams, *given: Any) -> tuple[State, Minibatch | None]:
        inputs, collected = jax.tree.map(lambda x: x[None], given)
        inputs = inputs._replace(keys=jax.random.wrap_key_data(inputs.keys, impl=KEYS))
        state, own = setup.live(state), setup.given(hparams, data)
        planned = loop.plan(own, state, inputs, collected)
        state, tally, minibatches = loop.run_block(own, state, hparams.limits, planned, record)
        return plain(loop.count(setup, state, tally)), minibatches

    (state, inputs, noise, _), (hparams, _) = before.packed.unpack(), constants.unpack()
    state = state._replace(memory=before.memory)
    return for_each(member, state, hparams, inputs, (*format.read(rollout), noise))


def iterate(
    setup: TrainingSetup,
    format: RolloutFormat,
    before: LoopState,
    constants: PackedTree,
    rollout: Array,
    data: Demonstrations | None,
) -> tuple[LoopState, FirstStep]:
    """`finish` one iteration and prepare the next."""
    state, _ = finish(setup, format, 0, before, constants, rollout, data)
    prepared = _prepare(setup, state, *constants.unpack())
    return LoopState(before.packed.repack(prepared), state.memory), _first_step(setup, prepared)


def _prepare(setup: TrainingSetup, state: State, hparams: HParams, until: Array) -> _Prepared:
    def member(state: State, hparams: HParams, until: Array) -> tuple[IterationInputs, Array]:
        block = loop.begin(setup, state, hparams, loop.upcoming(setup, state, hparams, until))
        inputs = jax.tree.map(lambda x: x[0], block)
        noise = setup.collector.draws(state.envs, inputs, setup.named(inputs.values))
        return inputs._replace(keys=jax.random.key_data(inputs.keys)), noise

    state = state._replace(memory=None)
    inputs, noise = for_each(member, state, hparams, until)
    return state, inputs, noise, hparams.teacher


def _act(setup: TrainingSetup, prepared: _Prepared, obs: Any, time: Any, memory: Any) -> Decision:
    (state, inputs, noise, teacher), player = prepared, setup.collector.player
    settings = setup.named(inputs.values.T)
    weights = setup.collector.numbers(state.learner.weights, teacher, state.past, settings)
    return collector.act(player, setup.names, weights, inputs.values, noise, obs, time, memory)


def _first_step(setup: TrainingSetup, prepared: _Prepared) -> FirstStep:
    def choose(prepared: _Prepared, active: Array) -> Decision:
        timestep = Timestep.of(prepared[0].envs)
        return _act(setup, prepared, timestep.obs, 0, timestep.memory(active))

    quota, params = prepared[1].quota.ravel(), env_params(setup.named(prepared[1].values.T))
    # Unfused, so that it rounds the same way in `begin` and in `iterate`.
    return FirstStep(quota, cpu.unfused(choose, prepared, quota > 0), params)
