"""Epochs of minibatches over one rollout, for the on-policy agents."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents.descent import Descent, Loss, Totals
from jaxrl.core.control import scan
from jaxrl.core.reductions import tally
from jaxrl.core.schedules import rounded
from jaxrl.core.types import Learner, Minibatch, Report, Rollout, Settings
from jaxrl.ops.minibatches import Split
from jaxrl.ops.rows import RowFormat, merge_axes


class Lesson(NamedTuple):
    """What an agent wants learnt from a rollout."""

    loss: Loss
    samples: Any  # [T, N, ...] for the loss
    # Adjusts one minibatch's samples, given which are valid.
    prepare: Callable[[Any, Array], Any] = lambda samples, valid: samples
    # Whether an epoch with these mean terms is the last.
    enough: Callable[[dict[str, Array]], Array | bool] = lambda means: False


class _Progress(NamedTuple):
    learner: Learner
    totals: Totals
    epochs: Array
    ended: Array


@dataclasses.dataclass(frozen=True)
class Epochs:
    descent: Descent
    split: Split
    fixed: int | None  # the count, if it is the same for every member and iteration
    ragged: bool  # whole episodes: most minibatches may be empty, so the loop ends early

    @property
    def metrics(self) -> tuple[str, ...]:
        return (*self.descent.terms, "grad_norm", "epochs_run")

    def run(
        self,
        key: Array,
        learner: Learner,
        rollout: Rollout,
        lesson: Lesson,
        settings: Settings,
        record: int,
    ) -> tuple[Learner, Report]:
        gather = self._gatherer(rollout, lesson)

        def wanted(progress: _Progress, index: Array) -> Array:
            return ~progress.ended & (index < rounded(settings["epochs"]))

        def epoch(progress: _Progress, inputs: tuple[Array, None]) -> tuple[_Progress, Any]:
            active = wanted(progress, inputs[0])
            batches, samples = gather(jax.random.fold_in(key, inputs[0]), active)
            learner, totals = self._descend(
                progress.learner, lesson.loss, batches, samples, settings
            )
            means = {
                name: x[0] / jnp.maximum(x[1], 1)
                for name, x in self.descent.metrics(totals).items()
            }
            ended = ~active | lesson.enough(means)
            progress = _Progress(
                learner, progress.totals.plus(totals), progress.epochs + active, ended
            )
            return progress, batches if record else None

        idle = self.descent.shards.sum(rollout.valid.sum()) == 0
        start = _Progress(learner, self.descent.nothing(), jnp.int32(0), idle)
        length = self.fixed or record or 2**30
        end, batches = scan(epoch, start, None, length, None if self.fixed else wanted)
        metrics = self.descent.metrics(end.totals) | {"epochs_run": tally(end.epochs)}
        return end.learner, Report(
            end.totals.steps, end.totals.samples, jnp.int32(0), metrics, batches
        )

    def _gatherer(
        self, rollout: Rollout, lesson: Lesson
    ) -> Callable[[Array, Array], tuple[Minibatch, Any]]:
        """A function that gathers all of an epoch's minibatches at once, `[M, L, B, ...]`."""
        items = merge_axes((rollout.obs, rollout.first, lesson.samples))
        row_format = RowFormat.of(items, 1)
        tables, envs = row_format.pack(items), rollout.valid.shape[1]

        def gather(key: Array, active: Array) -> tuple[Minibatch, Any]:
            time, env, valid = self.split.epoch(key, rollout.valid)
            obs, first, samples = row_format.take(tables, time * envs + env)
            carry = rollout.carry[time[:, 0], env[:, 0]]
            env += self.descent.shards.index() * envs
            batches = Minibatch(obs, first, carry, valid & active, env, time)
            return batches, jax.vmap(lesson.prepare)(samples, batches.valid)

        return gather

    def _descend(
        self, learner: Learner, loss: Loss, batches: Minibatch, samples: Any, settings: Settings
    ) -> tuple[Learner, Totals]:
        def step(carry: tuple[Learner, Totals], inputs: Any) -> tuple[tuple[Learner, Totals], None]:
            batch, sample = inputs[1]
            learner, totals, _ = self.descent.step(loss, carry[0], batch, sample, settings)
            return (learner, carry[1].plus(totals)), None

        filled = self.descent.shards.max(batches.valid.any((1, 2)).sum())
        proceed = (lambda _, index: index < filled) if self.ragged else None
        start = (learner, self.descent.nothing())
        return scan(step, start, (batches, samples), len(batches.valid), proceed)[0]
