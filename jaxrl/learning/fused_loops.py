"""The CUDA kernels in place of an agent's loops: over steps, over values and over minibatches."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.schedules import rounded
from jaxrl.core.types import Learner, Outputs, Rollout, Settings, Weights
from jaxrl.kernels import Target, cuda
from jaxrl.learning.actor import NetworkActor
from jaxrl.learning.epochs import Epochs, EpochState, Samples, Train, standardize
from jaxrl.learning.fused import towers_of
from jaxrl.learning.updates import StepSums
from jaxrl.learning.values import Valuation, Values, has_own_successor
from jaxrl.networks.torsos import flatten
from jaxrl.ops.rows import merge_axes

# A launch needs its epochs' shuffles beforehand. These bound their memory, and how many go unused.
_MOST_EPOCHS, _EPOCHS_IF_UNKNOWN = 32, 4
_SHORT_SORT = 2**13  # XLA may give each sort of a batch a single block, which is slow for long ones


def _network(actor: NetworkActor) -> cuda.MLP:
    size = actor.weight_shapes.flat.size
    towers, free = towers_of(actor, actor.params(np.arange(size)))
    return cuda.MLP(towers, free, actor.network.config.activation, size)


def rollout(
    actor: NetworkActor,
    step: Callable[..., Any],
    weights: Weights,
    runners: Any,
    draws: Any,
    settings: Settings,
) -> Any:
    """The step loop as one kernel. `step(runner, outputs, draw, settings)` is that of one env."""
    return cuda.rollout(
        _network(actor),
        weights.flat,
        lambda runner: actor.features(weights, runner.obs),
        functools.partial(step, settings=settings),
        runners,
        draws,
    )


def valuation(target: Target) -> Valuation:
    """`rollout_values` and `returns.recurrence` as a kernel each."""

    def values(actor: NetworkActor, weights: Weights, rollout: Rollout) -> Values:
        features, apart = functools.partial(actor.features, weights), has_own_successor(rollout)
        observations = rollout.obs, rollout.next_obs, apart
        outputs, value, successor = cuda.values(
            _network(actor), target, weights.flat, features, actor.value, *observations
        )
        return Values(outputs, value, jnp.where(apart, successor, jnp.roll(value, -1, 0)))

    return Valuation(values, cuda.recurrence)


@dataclasses.dataclass(frozen=True)
class KernelEpochs(Epochs):
    """The same epochs on the same minibatches, which the kernel gathers by their indices."""

    target: Target
    samples: int  # in a rollout

    @functools.cached_property
    def network(self) -> cuda.MLP:
        return _network(self.step.actor)

    @property
    def blocks(self) -> int:
        """Over how many a minibatch is spread."""
        return cuda.blocks_for(self.network, self.target, self.split.shape(self.samples)[1])

    @property
    def resident(self) -> bool:
        """Whether the weights stay on chip between gradient steps. If a gradient must first be
        added up over blocks or over devices, or the rate is steered, each step is a launch."""
        return self.blocks == 1 and self.step.shards.count == 1 and not self.step.steering

    @property
    def stride(self) -> int:
        """The epochs that are shuffled together, and if resident share a launch."""
        if self.fixed is not None and self.fixed <= _MOST_EPOCHS:
            return self.fixed
        return _EPOCHS_IF_UNKNOWN if self.resident else 1

    @property
    def undoes_faults(self) -> bool:
        """Whether one launch makes all steps, and so can take them back if any is not finite."""
        return self.resident and self.stride == self.fixed

    def trainer(
        self, key: Array, rollout: Rollout, samples: Samples, settings: Settings, record: int
    ) -> tuple[Train, int]:
        if record:
            return super().trainer(key, rollout, samples, settings, record)

        def loss(outputs: Outputs, sample: Any, statistics: Any) -> tuple[Array, list[Array]]:
            update = self.step.updates[0]
            value, terms = update.loss.on_outputs(
                outputs, standardize(sample, statistics), settings
            )
            return value, [terms[name] for name in update.terms]

        def train(state: EpochState, first: Array) -> tuple[EpochState, None]:
            left = jnp.where(state.ended, 0, jnp.int32(rounded(settings["epochs"])) - first)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(self.stride))
            data = self._minibatches(keys, state.learner.weights, rollout, samples)
            run = self._in_one_launch if self.resident else self._step_by_step
            return run(state, data, left, loss, settings), None

        return train, self.stride

    def _minibatches(
        self, keys: Array, weights: Weights, rollout: Rollout, samples: Samples
    ) -> cuda.Minibatches:
        """Those of an epoch for each key."""
        obs, rows_of_samples, usable = merge_axes((rollout.obs, samples, rollout.valid))
        features = flatten(self.step.actor.features(weights, obs))
        shuffle = functools.partial(self.shuffle, rollout=rollout, samples=samples)
        together = self.samples <= _SHORT_SORT
        chosen = merge_axes(jax.vmap(shuffle)(keys) if together else jax.lax.map(shuffle, keys))
        rows, valid = chosen.rows[:, 0], chosen.valid[:, 0]
        return cuda.Minibatches(
            features,
            rows_of_samples,
            jnp.where(usable[:, None], jnp.abs(features), 0).max(),
            jnp.where(valid, rows, -1),
            self.step.shards.sum(valid.sum(1)),
            chosen.statistics,
        )

    def _in_one_launch(
        self,
        state: EpochState,
        data: cuda.Minibatches,
        left: Array,
        loss: Any,
        settings: Settings,
    ) -> EpochState:
        learner = state.learner

        def is_last(terms: Array, samples: Array) -> Array | bool:
            steps = jnp.int32(len(data.counts) // self.stride)
            return not self.fixed and self.is_last(StepSums(steps, samples, terms), settings)

        done = cuda.update(
            self.network,
            self.target,
            learner.weights.flat,
            learner.optimizer,
            data,
            loss,
            functools.partial(self.step.updates[0].move, settings=settings),
            left,
            len(data.counts) // self.stride,
            is_last,
        )
        return EpochState(
            Learner(learner.weights._replace(flat=done.weights), done.optimizer, learner.extra),
            state.sums.plus(StepSums(done.steps, done.samples, done.sums)),
            state.epochs + done.epochs,
            done.ended,
        )

    def _step_by_step(
        self,
        state: EpochState,
        data: cuda.Minibatches,
        left: Array,
        loss: Any,
        settings: Settings,
    ) -> EpochState:
        numbers = jnp.arange(self.stride)
        counts = jnp.where(numbers[:, None] < left, data.counts.reshape(self.stride, -1), 0)
        gradient = cuda.Spread(self.network, self.target, self.blocks, data, loss, counts.shape[1])

        def epoch(state: EpochState, inputs: tuple[Array, Array]) -> tuple[EpochState, None]:
            number, counts = inputs

            def step(learner: Learner, inputs: tuple[Array, Array]) -> tuple[Learner, StepSums]:
                minibatch, count = inputs
                found = gradient(learner.weights.flat, number, minibatch)
                flat, sums = self.step.shards.sum(found)
                return self.step.apply(
                    learner, flat, jnp.where(count > 0, sums, 0), count, settings
                )

            return self.descend(state, number < left, step, counts, counts > 0, settings), None

        return jax.lax.scan(epoch, state, (numbers, counts))[0]
