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
    # What `prepare` needs to know about a whole minibatch, given which of its samples are valid.
    statistics: Callable[[Any, Array], Any] = lambda samples, valid: None
    # Adjusts each sample by its minibatch's statistics.
    prepare: Callable[[Any, Any], Any] = lambda samples, statistics: samples
    # Whether an epoch with these mean terms is the last.
    enough: Callable[[dict[str, Array]], Array | bool] = lambda means: False


class Shuffle(NamedTuple):
    """Minibatches by index, with a first axis of them, or one of them."""

    rows: Array  # [L, B] in the rollout with its time and env axes merged
    valid: Array  # [L, B]
    statistics: Any


class Progress(NamedTuple):
    learner: Learner
    totals: Totals
    epochs: Array
    ended: Array

    def wants(self, epoch: Array, settings: Settings) -> Array:
        """Whether the epoch of this number, from 0, is to run."""
        return ~self.ended & (epoch < rounded(settings["epochs"]))


# Runs some epochs from the one of a given number on. It also returns their minibatches, or None.
Train = Callable[[Progress, Array], tuple[Progress, Any]]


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
        train, stride = self.trainer(key, rollout, lesson, settings, record)
        idle = self.descent.shards.sum(rollout.valid.sum()) == 0
        end, batches = scan(
            lambda progress, inputs: train(progress, inputs[0] * stride),
            Progress(learner, self.descent.nothing(), jnp.int32(0), idle),
            None,
            -(-(self.fixed or record or 2**30) // stride),
            None if self.fixed else lambda progress, i: progress.wants(i * stride, settings),
        )
        metrics = self.descent.metrics(end.totals) | {"epochs_run": tally(end.epochs)}
        return end.learner, Report(
            end.totals.steps, end.totals.samples, jnp.int32(0), metrics, batches
        )

    def trainer(
        self, key: Array, rollout: Rollout, lesson: Lesson, settings: Settings, record: int
    ) -> tuple[Train, int]:
        """The function that trains, and how many epochs one call of it covers."""
        gather = self._gatherer(rollout, lesson)

        def step(learner: Learner, inputs: tuple[Array, Shuffle]) -> tuple[Learner, Totals]:
            return self.descent.step(lesson.loss, learner, *gather(inputs[1]), settings)[:2]

        def epoch(progress: Progress, number: Array) -> tuple[Progress, Any]:
            active = progress.wants(number, settings)
            shuffle = self.shuffle(jax.random.fold_in(key, number), rollout, lesson)
            shuffle = shuffle._replace(valid=shuffle.valid & active)
            filled = shuffle.valid.any((1, 2))
            progress = self.descend(progress, lesson, active, step, shuffle, filled)
            return progress, jax.vmap(gather)(shuffle)[0] if record else None

        return epoch, 1

    def shuffle(self, key: Array, rollout: Rollout, lesson: Lesson) -> Shuffle:
        """An epoch's minibatches. Only what their statistics read is gathered here."""
        time, env, valid = self.split.epoch(key, rollout.valid)
        rows = time * rollout.valid.shape[1] + env
        samples = jax.tree.map(
            lambda x: x.at[rows].get(mode="promise_in_bounds"), merge_axes(lesson.samples)
        )
        return Shuffle(rows, valid, jax.vmap(lesson.statistics)(samples, valid))

    def descend(
        self,
        progress: Progress,
        lesson: Lesson,
        active: Array,
        step: Callable[[Learner, Any], tuple[Learner, Totals]],
        minibatches: Any,
        filled: Array,
    ) -> Progress:
        """One epoch: `step(learner, (number, minibatch))` for each. `filled` is `[M]`."""

        def add(carry: tuple[Learner, Totals], inputs: Any) -> tuple[tuple[Learner, Totals], None]:
            learner, totals = step(carry[0], inputs)
            return (learner, carry[1].plus(totals)), None

        count = self.descent.shards.max(filled.sum())
        proceed = (lambda _, index: index < count) if self.ragged else None
        start = (progress.learner, self.descent.nothing())
        (learner, totals), _ = scan(add, start, minibatches, len(filled), proceed)
        ended = ~active | self.is_enough(lesson, totals.terms, totals.samples)
        return Progress(learner, progress.totals.plus(totals), progress.epochs + active, ended)

    def is_enough(self, lesson: Lesson, sums: Array, samples: Array) -> Array | bool:
        """Whether an epoch whose terms have these sums is the last."""
        means = sums[: len(self.descent.terms)] / jnp.maximum(samples, 1)
        return lesson.enough(dict(zip(self.descent.terms, means, strict=True)))

    def _gatherer(
        self, rollout: Rollout, lesson: Lesson
    ) -> Callable[[Shuffle], tuple[Minibatch, Any]]:
        """A function that gathers one minibatch and its samples, `[L, B, ...]`."""
        items = merge_axes((rollout.obs, rollout.first, lesson.samples))
        row_format = RowFormat.of(items, 1)
        tables, envs = row_format.pack(items), rollout.valid.shape[1]

        def gather(chosen: Shuffle) -> tuple[Minibatch, Any]:
            obs, first, samples = row_format.take(tables, chosen.rows)
            time, env = jnp.divmod(chosen.rows, envs)
            carry = rollout.carry[time[0], env[0]]
            env += self.descent.shards.index() * envs
            batch = Minibatch(obs, first, carry, chosen.valid, env, time)
            return batch, lesson.prepare(samples, chosen.statistics)

        return gather
