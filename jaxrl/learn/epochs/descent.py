"""Epochs of minibatches over one rollout."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.control import scan
from jaxrl.core.differentiation import off_zero
from jaxrl.core.reductions import tally
from jaxrl.core.rows import RowFormat, merge_axes
from jaxrl.core.schedules import rounded
from jaxrl.core.types import Learner, Minibatch, Report, Rollout, Settings
from jaxrl.learn import steering
from jaxrl.learn.epochs.minibatches import Split
from jaxrl.learn.updates import AGENT_KEYS, GradientStep, StepSums

Samples = dict[str, Any]  # what the agent's `targets` returned, or a part of that
Statistics = dict[str, tuple[Array, Array]]  # what to take from an entry, and what to divide it by


class MinibatchIndices(NamedTuple):
    """An epoch's minibatches by index, with a first axis of them; or one of them."""

    rows: Array  # [L, B] in the rollout with its time and env axes merged
    valid: Array  # [L, B]
    statistics: Statistics


class EpochState(NamedTuple):
    """What the loop over epochs carries."""

    learner: Learner
    sums: StepSums
    epochs: Array
    ended: Array

    def wants(self, epoch: Array, settings: Settings) -> Array:
        """Whether the epoch of this number, from 0, is to run."""
        return ~self.ended & (epoch < rounded(settings["epochs"]))


# Runs some epochs from the one of a given number on. It also returns their minibatches, or None.
Train = Callable[[EpochState, Array], tuple[EpochState, Any]]


def standardize(samples: Samples, statistics: Statistics) -> Samples:
    """Samples with some of their entries shifted and scaled by their minibatch's statistics."""
    return samples | {k: (samples[k] - mean) / scale for k, (mean, scale) in statistics.items()}


def partway(share: Array, before: Array, after: Array) -> Array:
    """What lies that share of the way from `before` to `after`. A counter goes all the way."""
    if not jnp.issubdtype(after.dtype, jnp.floating):
        return after
    between = (before + share * (after - before)).astype(after.dtype)
    return jnp.where((share < 1) & jnp.isfinite(before), between, after)


@dataclasses.dataclass(frozen=True)
class Epochs:
    step: GradientStep
    split: Split
    fixed: int | None  # the count, if it is the same for every member and iteration
    ragged: bool  # whole episodes or players: most minibatches may be empty, so the loop ends early
    standardized: tuple[str, ...]  # like the next, as `EpochAgent` describes it
    early_stop: tuple[str, str] | None

    @property
    def metrics(self) -> tuple[str, ...]:
        steered = (steering.METRIC,) if self.step.steering else ()
        return (*self.step.metric_names, "epochs_run", *steered)

    @property
    def undoes_faults(self) -> bool:
        """Whether one launch makes all steps, in place.

        It then takes them back if any is not finite, and itself keeps only the `kept_share`.
        """
        return False

    def run(
        self,
        key: Array,
        learner: Learner,
        rollout: Rollout,
        samples: Samples,
        settings: Settings,
        record: int,
        share: Array | float = 1.0,
    ) -> tuple[Learner, Report]:
        """Train on `samples` of `[T, N, ...]`. `record` is how many epochs to report.

        A rollout that has only a `share` of its steps gets all its epochs, which fit those few
        steps far too well. So the weights and the optimiser keep only a part of the change.
        """
        kept = self.kept_share(rollout.valid, share)
        train, stride = self.trainer(key, rollout, samples, settings, record, kept)
        idle = self.step.shards.sum(rollout.valid.sum()) == 0
        end, batches = scan(
            lambda state, inputs: train(state, inputs[0] * stride),
            EpochState(learner, self.step.nothing(), jnp.int32(0), idle),
            None,
            -(-(self.fixed or record or 2**30) // stride),
            None if self.fixed else lambda state, i: state.wants(i * stride, settings),
        )
        if record or not self.undoes_faults:
            end = end._replace(learner=self.settled(kept, learner, end.learner))
        metrics = self.step.tallies(end.sums) | {"epochs_run": tally(end.epochs)}
        if self.step.steering:
            rate = self.step.steered(end.learner, settings)["learning_rate"]
            metrics[steering.METRIC] = tally(rate)
        return end.learner, Report(end.sums.steps, end.sums.samples, jnp.int32(0), metrics, batches)

    def kept_share(self, valid: Array, share: Array | float) -> Array:
        """How much of its change an iteration keeps, so that it counts for `share` of a full one.

        That is more than `share` if the rollout fills fewer minibatches, and so makes fewer steps.
        """
        valid, shards = self.split.by_window(valid), self.step.shards
        starts = valid[:: self.split.length]
        filled = self.split.filled(-(-shards.sum(starts.sum()) // shards.count))
        kept = share * self.split.shape(self.split.most(*valid.shape))[0] / jnp.maximum(filled, 1)
        return jnp.where(share < 1, jnp.minimum(kept, 1), 1.0)

    def settled(self, kept: Array, before: Learner, after: Learner) -> Learner:
        """The learner that keeps this share of what the epochs have changed."""
        parts = [(x.weights.flat, x.optimizer, x.extra) for x in (before, after)]
        flat, optimizer, extra = jax.tree.map(functools.partial(partway, kept), *parts)
        return Learner(after.weights._replace(flat=flat), optimizer, extra, after.state)

    def trainer(
        self,
        key: Array,
        rollout: Rollout,
        samples: Samples,
        settings: Settings,
        record: int,
        kept: Array,
    ) -> tuple[Train, int]:
        """The function that trains, and how many epochs one call of it covers."""
        gather = self._gatherer(rollout, samples)

        def epoch(state: EpochState, number: Array) -> tuple[EpochState, Any]:
            active, own_key = state.wants(number, settings), jax.random.fold_in(key, number)
            chosen = self.shuffle(own_key, rollout, samples)
            chosen = chosen._replace(valid=chosen.valid & active)

            def step(learner: Learner, inputs: tuple[Array, Any]) -> tuple[Learner, StepSums]:
                step_key = jax.random.fold_in(own_key, jnp.uint32(AGENT_KEYS) + inputs[0])
                return self.step(learner, *gather(inputs[1]), step_key, settings)[:2]

            state = self.descend(state, active, step, chosen, chosen.valid.any((1, 2)), settings)
            return state, jax.vmap(gather)(chosen)[0] if record else None

        return epoch, 1

    def shuffle(self, key: Array, rollout: Rollout, samples: Samples) -> MinibatchIndices:
        """An epoch's minibatches. Only what their statistics read is gathered here."""
        time, env, valid = self.split.epoch(key, rollout.valid)
        rows = time * rollout.valid.shape[1] + env
        entries = {
            name: merge_axes(samples[name]).at[rows].get(mode="promise_in_bounds")
            for name in self.standardized
        }
        own = valid & ~merge_axes(rollout.advice.taken)[rows] if rollout.advice else valid
        statistics = {name: jax.vmap(self.statistics)(x, own) for name, x in entries.items()}
        return MinibatchIndices(rows, valid, statistics)

    def statistics(self, values: Array, valid: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of one entry of a minibatch, over all shards."""
        count, mean, variance = self.step.shards.moments(values, valid)
        deviation = jnp.sqrt(off_zero(variance) * count / jnp.maximum(count - 1, 1))
        # A lone sample would become 0, and teach nothing. Equal ones have no spread to divide by.
        return jnp.where(count > 1, mean, 0.0), jnp.where(variance > 0, deviation + 1e-8, 1.0)

    def descend(
        self,
        state: EpochState,
        active: Array,
        step: Callable[[Learner, Any], tuple[Learner, StepSums]],
        minibatches: Any,
        filled: Array,
        settings: Settings,
    ) -> EpochState:
        """Run one epoch, with `step(learner, (number, minibatch))` for each `filled` `[M]` one."""

        def add(carry: tuple[Learner, StepSums], inputs: Any) -> tuple[Any, None]:
            learner, sums = step(carry[0], inputs)
            return (self.step.steer(learner, sums, settings), carry[1].plus(sums)), None

        count = self.step.shards.max(filled.sum())
        proceed = (lambda _, index: index < count) if self.ragged else None
        start = (state.learner, self.step.nothing())
        (learner, sums), _ = scan(add, start, minibatches, len(filled), proceed)
        ended = ~active | self.is_last(sums, settings)
        return EpochState(learner, state.sums.plus(sums), state.epochs + active, ended)

    def is_last(self, sums: StepSums, settings: Settings) -> Array | bool:
        """Whether an epoch with these sums ends the iteration's epochs early."""
        if self.early_stop is None:
            return False
        limit, term = self.early_stop
        total, count = self.step.metrics(sums)[term]
        return total / jnp.maximum(count, 1) > settings[limit]

    def _gatherer(
        self, rollout: Rollout, samples: Samples
    ) -> Callable[[MinibatchIndices], tuple[Minibatch, Samples]]:
        """A function that gathers one minibatch and its samples, `[L, B, ...]`."""
        items = merge_axes((rollout.obs, rollout.first, samples))
        row_format = RowFormat.of(items, 1)
        tables, envs = row_format.pack(items), rollout.valid.shape[1]

        def gather(chosen: MinibatchIndices) -> tuple[Minibatch, Samples]:
            obs, first, samples = row_format.take(tables, chosen.rows)
            time, env = jnp.divmod(chosen.rows, envs)
            carry = rollout.carry[time[0], env[0]]
            env += self.step.shards.index() * envs
            batch = Minibatch(obs, first, carry, chosen.valid, env, time)
            return batch, standardize(samples, chosen.statistics)

        return gather
