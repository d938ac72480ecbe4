"""Deep Q-learning (Mnih et al. 2015), plain unless the config says otherwise.

Gradient steps and target updates fall due at fixed counts of env steps after warm-up. An iteration
makes those that its steps have passed, in their order, so the number of envs changes neither.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents.actor import NetworkActor
from jaxrl.agents.descent import Descent, Terms, Totals
from jaxrl.config.agents import DQNConfig
from jaxrl.core.control import scan, select
from jaxrl.core.reductions import masked_sum
from jaxrl.core.types import Learner, Minibatch, Outputs, Report, Rollout, Settings, Weights
from jaxrl.ops import losses, priorities, returns
from jaxrl.ops.distributions import EpsilonGreedy, pick
from jaxrl.ops.replay import Replay, Ring, Window

TERMS = ("q_loss", "q_value", "td_error")
_LEAST_ERROR = 1e-6  # keeps every step's priority above 0


class Clocks(NamedTuple):
    warmup: Array  # env steps left
    update: Array  # env steps since the last gradient step, times the period's denominator
    target: Array  # env steps since the last target update


class Extra(NamedTuple):
    target: Array  # [W]
    clocks: Clocks


class Memory(NamedTuple):
    ring: Ring
    priorities: priorities.Priorities | None


class Sample(NamedTuple):
    action: Array
    target: Array
    importance: Array


class Draw(NamedTuple):
    key: Array
    wanted: Array  # false where only another member has a gradient step due
    written: Array  # steps that this iteration added to replay


class _Progress(NamedTuple):
    learner: Learner
    priorities: priorities.Priorities | None
    totals: Totals
    target_updates: Array


@dataclasses.dataclass(frozen=True)
class DQN:
    config: DQNConfig
    actor: NetworkActor
    rule: EpsilonGreedy
    descent: Descent
    length: int  # of a window
    cheap_gates: bool  # a loop that ends early costs no round trip to the host

    @property
    def metrics(self) -> tuple[str, ...]:
        return (*TERMS, "grad_norm")

    def init(self, key: Array, weights: Weights | None = None) -> Learner:
        learner = self.descent.init(key, weights)
        clocks = Clocks(jnp.int32(self.config.warmup_env_steps), jnp.int32(0), jnp.int32(0))
        return learner._replace(extra=Extra(learner.weights.flat, clocks))

    def replay(self, rollout: Rollout) -> Replay:
        return Replay.of(rollout, self.config.replay_capacity // self.descent.shards.count)

    def init_memory(self, rollout: Rollout) -> Memory:
        replay = self.replay(rollout)
        return Memory(
            replay.init(), priorities.init(replay.capacity) if self.config.prioritized else None
        )

    def learn(
        self,
        key: Array,
        learner: Learner,
        memory: Memory,
        rollout: Rollout,
        settings: Settings,
        record: int = 0,
    ) -> tuple[Learner, Memory, Report]:
        replay, shards = self.replay(rollout), self.descent.shards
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

        def update(progress: _Progress, inputs: tuple[Array, None]) -> tuple[_Progress, Any]:
            index = inputs[0]
            # Target updates that fell due before this gradient step's env step come first.
            earlier = ((index + 1) * period.numerator - clocks.update - 1) // period.denominator
            targets = jnp.minimum((clocks.target + earlier) // every, targets_due)
            progress = self.update_target(progress, targets, settings)
            draw = Draw(jax.random.fold_in(key, index), index < due, rollout.valid.sum())
            progress, batch = self.update(progress, replay, ring, draw, settings)
            return progress, batch if record else None

        most = rollout.valid.size * shards.count / period
        gated = self.cheap_gates or most.denominator > 1
        start = _Progress(learner, tree, self.descent.nothing(), jnp.int32(0))
        end, batches = scan(
            update, start, None, math.ceil(most), (lambda _, i: i < due) if gated else None
        )
        end = self.update_target(end, targets_due, settings)

        clocks = Clocks(jnp.maximum(clocks.warmup - collected, 0), update_clock, target_clock)
        learner = end.learner._replace(extra=Extra(end.learner.extra.target, clocks))
        batches = jax.tree.map(lambda x: x[None], batches)
        report = Report(
            end.totals.steps,
            end.totals.samples,
            targets_due,
            self.descent.metrics(end.totals),
            batches,
        )
        return learner, Memory(ring, end.priorities), report

    def update_target(self, progress: _Progress, total: Array, settings: Settings) -> _Progress:
        """Make target updates until this iteration has made `total`."""
        learner, count = progress.learner, total - progress.target_updates
        kept = jnp.where(count > 0, (1 - settings["target_tau"]) ** count, 1.0)
        target = kept * learner.extra.target + (1 - kept) * learner.weights.flat
        learner = learner._replace(extra=learner.extra._replace(target=target))
        return progress._replace(learner=learner, target_updates=total)

    def update(
        self, progress: _Progress, replay: Replay, ring: Ring, draw: Draw, settings: Settings
    ) -> tuple[_Progress, Minibatch]:
        """One gradient step on windows drawn from replay."""
        learner, tree, shards = progress.learner, progress.priorities, self.descent.shards
        count = max(1, self.config.batch_size // self.length) // shards.count
        if tree is None:
            slots, importance = replay.draw(draw.key, ring, count), jnp.ones(count)
        else:
            slots, probability = priorities.draw(draw.key, tree, count)
            importance = priorities.importance(probability, settings["priority_beta"])
            importance /= jnp.maximum(shards.max(importance.max()), 1e-30)
        window = replay.window(ring, slots, 0, self.length + self.config.n_step - 1)
        target_weights = learner.weights._replace(flat=learner.extra.target)
        carries = [self.burn_in(w, replay, ring, window) for w in (learner.weights, target_weights)]
        target = self.targets(
            (learner.weights, target_weights), carries, replay, ring, window, settings
        )

        steps, env, _, age = jax.tree.map(lambda x: x[: self.length], window)
        time = (draw.written - 1 - age) // replay.num_envs
        env += shards.index() * replay.num_envs
        batch = Minibatch(steps.obs, steps.first, carries[0], steps.valid & draw.wanted, env, time)
        sample = Sample(steps.action, target, jnp.broadcast_to(importance, target.shape))
        learner, totals, terms = self.descent.step(self.loss, learner, batch, sample, settings)
        if tree is not None:
            error = jax.vmap(masked_sum, 1)(terms["td_error"], steps.valid) / steps.valid.sum(0)
            priority = (error + _LEAST_ERROR) ** settings["priority_alpha"]
            tree = priorities.update(tree, slots, priority, batch.valid[0])
        return _Progress(
            learner, tree, progress.totals.plus(totals), progress.target_updates
        ), batch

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
        networks: tuple[Weights, Weights],
        carries: list[Array],
        replay: Replay,
        ring: Ring,
        window: Window,
        settings: Settings,
    ) -> Array:
        """The n-step targets `[L, B]`. `networks` and `carries` are online, then target."""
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

        def next_q(weights: Weights, carry: Array) -> Array:
            _, after = self.actor.unroll(weights, steps.obs, steps.first, carry)
            # A final observation keeps its old episode's carry.
            outputs, _ = self.actor.bind(weights)(
                next_obs, jnp.zeros(last.shape, bool), at_last(after)
            )
            return self.rule.q_values(outputs, self.actor.mask(next_obs))

        q = next_q(networks[1], carries[1])
        if self.config.double:  # van Hasselt et al. 2016
            return total + discount * pick(q, next_q(networks[0], carries[0]).argmax(-1))
        return total + discount * q.max(-1)

    def loss(self, outputs: Outputs, sample: Sample, settings: Settings) -> tuple[Array, Terms]:
        q = self.rule.q_of(outputs, sample.action)
        error = losses.huber if self.config.loss == "huber" else losses.squared
        loss = sample.importance * error(q, sample.target)
        return loss, {"q_loss": loss, "q_value": q, "td_error": jnp.abs(sample.target - q)}
