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

from jaxrl.agents.actor import NetworkActor
from jaxrl.agents.descent import Totals
from jaxrl.agents.epochs import Epochs, Lesson, Progress, Train
from jaxrl.agents.fused import towers_of
from jaxrl.agents.values import Valuation, Values, has_own_successor
from jaxrl.core.schedules import rounded
from jaxrl.core.types import Learner, Outputs, Rollout, Settings, Weights
from jaxrl.kernels import Target, cuda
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
        return _network(self.descent.actor)

    @property
    def blocks(self) -> int:
        """Over how many a minibatch is spread."""
        return cuda.blocks_for(self.network, self.target, self.split.shape(self.samples)[1])

    @property
    def resident(self) -> bool:
        """Whether the weights stay on chip between gradient steps. If a gradient must first be
        added up over blocks or over devices, each step is a launch."""
        return self.blocks == 1 and self.descent.shards.count == 1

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
        self, key: Array, rollout: Rollout, lesson: Lesson, settings: Settings, record: int
    ) -> tuple[Train, int]:
        if record:
            return super().trainer(key, rollout, lesson, settings, record)

        def loss(outputs: Outputs, sample: Any, statistics: Any) -> tuple[Array, list[Array]]:
            value, terms = lesson.loss(outputs, lesson.prepare(sample, statistics), settings)
            return value, [terms[name] for name in self.descent.terms]

        def train(progress: Progress, first: Array) -> tuple[Progress, None]:
            left = jnp.where(progress.ended, 0, jnp.int32(rounded(settings["epochs"])) - first)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(self.stride))
            data = self._minibatches(keys, progress.learner.weights, rollout, lesson)
            run = self._in_one_launch if self.resident else self._step_by_step
            return run(progress, data, left, loss, lesson, settings), None

        return train, self.stride

    def _minibatches(
        self, keys: Array, weights: Weights, rollout: Rollout, lesson: Lesson
    ) -> cuda.Minibatches:
        """Those of an epoch for each key."""
        obs, samples, usable = merge_axes((rollout.obs, lesson.samples, rollout.valid))
        features = flatten(self.descent.actor.features(weights, obs))
        shuffle = functools.partial(self.shuffle, rollout=rollout, lesson=lesson)
        together = self.samples <= _SHORT_SORT
        chosen = merge_axes(jax.vmap(shuffle)(keys) if together else jax.lax.map(shuffle, keys))
        rows, valid = chosen.rows[:, 0], chosen.valid[:, 0]
        return cuda.Minibatches(
            features,
            samples,
            jnp.where(usable[:, None], jnp.abs(features), 0).max(),
            jnp.where(valid, rows, -1),
            self.descent.shards.sum(valid.sum(1)),
            chosen.statistics,
        )

    def _in_one_launch(
        self,
        progress: Progress,
        data: cuda.Minibatches,
        left: Array,
        loss: Any,
        lesson: Lesson,
        settings: Settings,
    ) -> Progress:
        learner = progress.learner
        done = cuda.update(
            self.network,
            self.target,
            learner.weights.flat,
            learner.optimizer,
            data,
            loss,
            functools.partial(self.descent.move, settings=settings),
            left,
            len(data.counts) // self.stride,
            (lambda *_: False) if self.fixed else functools.partial(self.is_enough, lesson),
        )
        return Progress(
            Learner(learner.weights._replace(flat=done.weights), done.optimizer, learner.extra),
            progress.totals.plus(Totals(done.steps, done.samples, done.sums)),
            progress.epochs + done.epochs,
            done.ended,
        )

    def _step_by_step(
        self,
        progress: Progress,
        data: cuda.Minibatches,
        left: Array,
        loss: Any,
        lesson: Lesson,
        settings: Settings,
    ) -> Progress:
        numbers = jnp.arange(self.stride)
        counts = jnp.where(numbers[:, None] < left, data.counts.reshape(self.stride, -1), 0)
        gradient = cuda.Spread(self.network, self.target, self.blocks, data, loss, counts.shape[1])

        def epoch(progress: Progress, inputs: tuple[Array, Array]) -> tuple[Progress, None]:
            number, counts = inputs

            def step(learner: Learner, inputs: tuple[Array, Array]) -> tuple[Learner, Totals]:
                minibatch, count = inputs
                found = gradient(learner.weights.flat, number, minibatch)
                flat, sums = self.descent.shards.sum(found)
                return self.descent.apply(
                    learner, flat, jnp.where(count > 0, sums, 0), count, settings
                )

            return self.descend(progress, lesson, number < left, step, counts, counts > 0), None

        return jax.lax.scan(epoch, progress, (numbers, counts))[0]
