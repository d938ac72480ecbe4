"""The replay regime: keep steps in a buffer, and train on draws from it beside target networks.

Gradient steps and target updates fall due at fixed counts of env steps after warm-up. After each
collection, every one that has come due is run, in the order in which they fell due. So the number
of envs changes neither of the two rates.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.regimes import ReplayConfig
from jaxrl.core.control import scan, select
from jaxrl.core.reductions import masked_sum
from jaxrl.core.types import Learner, Minibatch, Report, Rollout, Settings, Weights
from jaxrl.learning.actor import NetworkActor
from jaxrl.learning.agent import ReplayAgent
from jaxrl.learning.batch import Batch, Networks, Observations, Predecessors
from jaxrl.learning.updates import AGENT_KEYS, GradientStep, StepSums
from jaxrl.ops import priorities, returns
from jaxrl.ops.replay import Replay, Ring, Window

PRIORITY_TERM = "td_error"  # the logged value from which priorities are made
_LEAST_ERROR = 1e-6  # keeps every step's priority above 0


class Clocks(NamedTuple):
    warmup: Array  # env steps left
    update: Array  # env steps since the last gradient step, times the period's denominator
    target: Array  # env steps since the last target update


class TargetState(NamedTuple):
    target: Array  # [W] the target networks' weights
    clocks: Clocks


class ReplayMemory(NamedTuple):
    ring: Ring
    priorities: priorities.Priorities | None


class Draw(NamedTuple):
    """One gradient step's draw from replay."""

    key: Array
    wanted: Array  # false where only another member has a gradient step due
    written: Array  # steps that this iteration added to replay


class _LoopState(NamedTuple):
    learner: Learner
    priorities: priorities.Priorities | None
    sums: StepSums
    target_updates: Array


@dataclasses.dataclass(frozen=True)
class ReplayRegime:
    agent: ReplayAgent
    config: ReplayConfig
    step: GradientStep
    length: int  # of a window
    cheap_gates: bool  # a loop that ends early costs no round trip to the host

    @property
    def actor(self) -> NetworkActor:
        return self.step.actor

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.step.metric_names

    def init(self, key: Array, weights: Weights | None, settings: Settings) -> Learner:
        return self.with_targets(self.step.init(key, weights, settings))

    def with_targets(self, learner: Learner) -> Learner:
        """A new learner, with a copy of its weights as the target networks."""
        clocks = Clocks(jnp.int32(self.config.warmup_env_steps), jnp.int32(0), jnp.int32(0))
        return learner._replace(extra=TargetState(learner.weights.flat, clocks))

    def replay(self, rollout: Rollout) -> Replay:
        return Replay.of(rollout, self.config.replay_capacity // self.step.shards.count)

    def init_memory(self, rollout: Rollout) -> ReplayMemory:
        replay = self.replay(rollout)
        return ReplayMemory(
            replay.init(), priorities.init(replay.capacity) if self.config.prioritized else None
        )

    def learn(
        self,
        key: Array,
        learner: Learner,
        memory: ReplayMemory,
        rollout: Rollout,
        settings: Settings,
        record: int = 0,
    ) -> tuple[Learner, ReplayMemory, Report]:
        replay, shards = self.replay(rollout), self.step.shards
        ring, slots = replay.write(memory.ring, rollout)
        tree = memory.priorities
        if tree is not None:
            tree = priorities.update(tree, slots, tree.largest, slots < replay.capacity)
        learner = learner._replace(weights=self.actor.observe(learner.weights, rollout, shards))

        clocks, period, every = (
            learner.extra.clocks,
            self.config.update_period,
            self.config.target_every_env_steps,
        )
        collected = shards.sum(rollout.valid.sum())
        steps = jnp.maximum(collected - clocks.warmup, 0)
        due, update_clock = jnp.divmod(clocks.update + steps * period.denominator, period.numerator)
        targets_due, target_clock = jnp.divmod(clocks.target + steps, every)

        def update(loop: _LoopState, inputs: tuple[Array, None]) -> tuple[_LoopState, Any]:
            index = inputs[0]
            # Target updates that fell due before this gradient step's env step come first.
            earlier = ((index + 1) * period.numerator - clocks.update - 1) // period.denominator
            targets = jnp.minimum((clocks.target + earlier) // every, targets_due)
            loop = self.update_target(loop, targets, settings)
            draw = Draw(jax.random.fold_in(key, index), index < due, rollout.valid.sum())
            loop, batch = self.update(loop, replay, ring, draw, settings)
            return loop, batch if record else None

        most = rollout.valid.size * shards.count / period
        gated = self.cheap_gates or most.denominator > 1
        start = _LoopState(learner, tree, self.step.nothing(), jnp.int32(0))
        end, batches = scan(
            update, start, None, math.ceil(most), (lambda _, i: i < due) if gated else None
        )
        end = self.update_target(end, targets_due, settings)

        clocks = Clocks(jnp.maximum(clocks.warmup - collected, 0), update_clock, target_clock)
        learner = end.learner._replace(extra=TargetState(end.learner.extra.target, clocks))
        batches = jax.tree.map(lambda x: x[None], batches)
        report = Report(
            end.sums.steps,
            end.sums.samples,
            targets_due,
            self.step.tallies(end.sums),
            batches,
        )
        return learner, ReplayMemory(ring, end.priorities), report

    def update_target(self, loop: _LoopState, total: Array, settings: Settings) -> _LoopState:
        """Make target updates until this iteration has made `total`."""
        learner, count = loop.learner, total - loop.target_updates
        kept = jnp.where(count > 0, (1 - settings["target_tau"]) ** count, 1.0)
        target = kept * learner.extra.target + (1 - kept) * learner.weights.flat
        learner = learner._replace(extra=learner.extra._replace(target=target))
        return loop._replace(learner=learner, target_updates=total)

    def update(
        self, loop: _LoopState, replay: Replay, ring: Ring, draw: Draw, settings: Settings
    ) -> tuple[_LoopState, Minibatch]:
        """One gradient step on windows drawn from replay."""
        learner, tree, shards = loop.learner, loop.priorities, self.step.shards
        count, importance = self.config.batch_windows(self.length) // shards.count, None
        if tree is None:
            slots = replay.draw(draw.key, ring, count)
        else:
            slots, probability = priorities.draw(draw.key, tree, count)
            importance = priorities.importance(probability, settings["priority_beta"])
            importance /= jnp.maximum(shards.max(importance.max()), 1e-30)
        window = replay.window(ring, slots, 0, self.length + self.config.n_step - 1)
        carry, targets = self.targets(draw.key, learner, replay, ring, window, settings)

        steps, env, _, age = jax.tree.map(lambda x: x[: self.length], window)
        time = (draw.written - 1 - age) // replay.num_envs
        env += shards.index() * replay.num_envs
        batch = Minibatch(steps.obs, steps.first, carry, steps.valid & draw.wanted, env, time)
        samples = self.step.samples(targets, steps.obs)
        learner, sums, terms = self.step(learner, batch, samples, draw.key, settings, importance)
        if tree is not None:
            errors = jnp.abs(terms[PRIORITY_TERM])
            error = jax.vmap(masked_sum, 1)(errors, steps.valid) / steps.valid.sum(0)
            priority = (error + _LEAST_ERROR) ** settings["priority_alpha"]
            tree = priorities.update(tree, slots, priority, batch.valid[0])
        return _LoopState(learner, tree, loop.sums.plus(sums), loop.target_updates), batch

    def burn_in(self, weights: Weights, replay: Replay, ring: Ring, window: Window) -> Array:
        """The carry at a window's start: the stored one, refreshed if the steps before are held."""
        stored, length = window.steps.carry[0], self.config.burn_in
        if not length:
            return stored
        before = replay.window(ring, window.slot[0], -length, length).steps
        _, carries = self.actor.unroll(weights, before.obs, before.first, before.carry[0])
        return select(before.valid.all(0), carries[-1], stored)

    def targets(
        self,
        key: Array,
        learner: Learner,
        replay: Replay,
        ring: Ring,
        window: Window,
        settings: Settings,
    ) -> tuple[Array, dict[str, Any]]:
        """The online networks' carry at the start of each window, and the agent's targets.

        `window` has `n_step - 1` steps more than are trained.
        """
        steps, n = window.steps, self.config.n_step
        reward = steps.reward * self.config.reward_scale
        total, discount, last = returns.n_step_returns(
            reward, steps.terminated, steps.done, steps.valid, settings["gamma"], n
        )

        def at_last(x: Array) -> Array:
            return x if n == 1 else x[last, jnp.arange(last.shape[1])]

        next_obs = (
            steps.next_obs if n == 1 else replay.steps(ring, at_last(window.slot))[0].next_obs
        )
        own = steps if n == 1 else jax.tree.map(lambda x: x[: self.length], steps)
        before = Predecessors(steps.obs, steps.first, at_last)
        batch = Batch(
            Observations._of(self.actor, own.obs, own.first),
            own.action,
            total,
            discount,
            Observations._after(self.actor, next_obs, last.shape, before),
            own.done,
            own.valid,
            self.step.shards,
        )
        both = learner.weights, learner.weights._replace(flat=learner.extra.target)
        carries = [self.burn_in(weights, replay, ring, window) for weights in both]
        online, target = (Networks(self.actor, *pair) for pair in zip(both, carries, strict=True))
        key = jax.random.fold_in(key, AGENT_KEYS)
        return carries[0], self.agent.targets(online, target, batch, key, settings)
