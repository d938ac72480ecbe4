"""The kernels in place of the loop over epochs and minibatches."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.accel.cuda import kernels
from jaxrl.accel.cuda.stages.mlp import flat_network
from jaxrl.core.rows import merge_axes
from jaxrl.core.schedules import rounded
from jaxrl.core.types import Learner, Outputs, Rollout, Settings
from jaxrl.learn.epochs.descent import Epochs, EpochState, Samples, Train, standardize
from jaxrl.learn.updates import StepSums

# A launch needs its epochs' shuffles beforehand. These bound their memory, and how many go unused.
_MOST_EPOCHS, _EPOCHS_IF_UNKNOWN = 32, 4
_SHORT_SORT = 2**13  # XLA may give each sort of a batch a single block, which is slow for long ones


@dataclasses.dataclass(frozen=True)
class KernelEpochs(Epochs):
    """The same epochs on the same minibatches, which the kernel gathers by their indices."""

    gpu: kernels.TargetGPU
    samples: int  # in a rollout

    @functools.cached_property
    def network(self) -> kernels.FlatNetwork:
        return flat_network(self.step.actor)

    @property
    def resident(self) -> bool:
        """Whether the weights stay on chip between gradient steps.

        If a gradient must first be added up over blocks or over devices, or the learning rate is
        steered, each step is a launch.
        """
        if self.step.shards.count > 1 or self.step.steering:
            return False
        return kernels.stays_on_chip(self.network, self.gpu, self.split.shape(self.samples)[1])

    @property
    def stride(self) -> int:
        """The epochs that are shuffled together, and if resident share a launch."""
        if self.fixed is not None and self.fixed <= _MOST_EPOCHS:
            return self.fixed
        return _EPOCHS_IF_UNKNOWN if self.resident else 1

    @property
    def undoes_faults(self) -> bool:
        return self.resident and self.stride == self.fixed

    def trainer(
        self,
        key: Array,
        rollout: Rollout,
        samples: Samples,
        settings: Settings,
        record: int,
        kept: Array,
    ) -> tuple[Train, int]:
        if record:
            return super().trainer(key, rollout, samples, settings, record, kept)

        def loss(outputs: Outputs, sample: Any, statistics: Any) -> tuple[Array, list[Array]]:
            update = self.step.updates[0]
            value, terms = update.loss.on_outputs(
                outputs, standardize(sample, statistics), settings
            )
            return value, [terms[name] for name in update.terms]

        def train(state: EpochState, first: Array) -> tuple[EpochState, None]:
            left = jnp.where(state.ended, 0, jnp.int32(rounded(settings["epochs"])) - first)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(self.stride))
            table = kernels.SampleTable(
                functools.partial(self.step.actor.features, state.learner.weights),
                *merge_axes((rollout.obs, samples, rollout.valid)),
            )
            given = state, table, self._minibatches(keys, rollout, samples), left, loss, settings
            if not self.resident:
                return self._step_by_step(*given), None
            return self._in_one_launch(*given, kept if self.undoes_faults else 1.0), None

        return train, self.stride

    def _minibatches(
        self, keys: Array, rollout: Rollout, samples: Samples
    ) -> kernels.MinibatchTable:
        """Shuffle the minibatches of one epoch for each key."""
        shuffle = functools.partial(self.shuffle, rollout=rollout, samples=samples)
        together = self.samples <= _SHORT_SORT
        chosen = jax.vmap(shuffle)(keys) if together else jax.lax.map(shuffle, keys)
        rows, valid = chosen.rows[:, :, 0], chosen.valid[:, :, 0]
        counts = self.step.shards.sum(valid.sum(-1))
        return kernels.MinibatchTable(jnp.where(valid, rows, -1), counts, chosen.statistics)

    def _in_one_launch(
        self,
        state: EpochState,
        table: kernels.SampleTable,
        minibatches: kernels.MinibatchTable,
        left: Array,
        loss: Any,
        settings: Settings,
        kept: Array | float,
    ) -> EpochState:
        learner = state.learner

        def is_last(terms: Array, samples: Array) -> Array | bool:
            steps = jnp.int32(minibatches.counts.shape[1])
            return not self.fixed and self.is_last(StepSums(steps, samples, terms), settings)

        done = kernels.update(
            self.network,
            self.gpu,
            learner.weights.flat,
            learner.optimizer,
            table,
            minibatches,
            loss,
            functools.partial(self.step.updates[0].move, settings=settings),
            left,
            is_last,
            kept,
        )
        return EpochState(
            learner._replace(
                weights=learner.weights._replace(flat=done.weights), optimizer=done.optimizer
            ),
            state.sums.plus(StepSums(done.steps, done.samples, done.sums)),
            state.epochs + done.epochs,
            done.ended,
        )

    def _step_by_step(
        self,
        state: EpochState,
        table: kernels.SampleTable,
        minibatches: kernels.MinibatchTable,
        left: Array,
        loss: Any,
        settings: Settings,
    ) -> EpochState:
        numbers = jnp.arange(self.stride)
        counts = jnp.where(numbers[:, None] < left, minibatches.counts, 0)
        gradient = kernels.MinibatchGradients(self.network, self.gpu, table, minibatches, loss)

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
