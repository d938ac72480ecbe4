"""The epochs regime: make targets from a rollout, train on it for some epochs, and drop it."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core import normalization, returns
from jaxrl.core.reductions import tally
from jaxrl.core.types import Learner, Minibatch, Report, Rollout, Settings, Weights
from jaxrl.learn.agent import EpochAgent
from jaxrl.learn.batch import (
    Batch,
    CallScope,
    Networks,
    Observations,
    Predecessors,
    RolloutContext,
    Sample,
    kept_state,
)
from jaxrl.learn.epochs.descent import Epochs
from jaxrl.learn.epochs.values import Valuation
from jaxrl.learn.regime import Regime
from jaxrl.learn.updates import AGENT_KEYS, GradientStep, StepSums


@dataclasses.dataclass(frozen=True)
class EpochRegime(Regime):
    """Trains on each rollout for some epochs. What is `due` in an iteration is its random key."""

    agent: EpochAgent
    epochs: Epochs
    valuation: Valuation
    diagnostics: tuple[str, ...] = ()  # the names that the agent's method of that name returns

    @property
    def step(self) -> GradientStep:
        return self.epochs.step

    def with_step(self, step: GradientStep) -> EpochRegime:
        return dataclasses.replace(self, epochs=dataclasses.replace(self.epochs, step=step))

    @property
    def undoes_faults(self) -> bool:
        return self.epochs.undoes_faults

    @property
    def metrics(self) -> tuple[str, ...]:
        return (*self.epochs.metrics, *self.diagnostics)

    def init_memory(self, rollout: Rollout) -> Array | None:
        """Each env's discounted return so far, by whose spread rewards are normalised."""
        normalizes = self.agent.config.normalize_rewards
        return jnp.zeros(rollout.valid.shape[1]) if normalizes else None

    def plan(
        self, keys: Array, learner: Learner, memory: Array | None, rollout: Rollout, steps: Array
    ) -> Array:
        return keys

    def train(
        self,
        due: Array,
        active: Array,
        learner: Learner,
        memory: Array | None,
        rollout: Rollout,
        settings: Settings,
        share: Array | float,
        record: int = 0,
    ) -> tuple[Learner, Array | None, StepSums, Minibatch | None]:
        weights, shards = learner.weights, self.step.shards
        if self.agent.observe_first:
            weights = self.actor.observe(weights, rollout, shards, settings)
        weights, memory, reward = self.scale_rewards(weights, memory, rollout, settings)
        learner = learner._replace(weights=weights)
        learner, batch, targets = self.targets(
            due, learner, rollout._replace(reward=reward), settings
        )
        samples = self.step.samples(targets, rollout.obs, rollout.advice)
        learner, report = self.epochs.run(due, learner, rollout, samples, settings, record, share)
        for name, value in self.agent.diagnostics(batch, Sample(targets)).items():
            report.metrics[name] = tally(value, ~jnp.isnan(value))
        if not self.agent.observe_first:
            learner = learner._replace(
                weights=self.actor.observe(learner.weights, rollout, shards, settings)
            )
        rows = jnp.stack([report.metrics[name] for name in self.metrics])
        sums = StepSums(report.gradient_steps, report.samples_trained, rows)
        return learner, memory, sums, report.minibatches

    def report(self, due: Array, sums: StepSums) -> Report:
        metrics = dict(zip(self.metrics, sums.terms, strict=True))
        return Report(sums.steps, sums.samples, jnp.int32(0), metrics)

    def scale_rewards(
        self, weights: Weights, so_far: Array | None, rollout: Rollout, settings: Settings
    ) -> tuple[Weights, Array | None, Array]:
        """The rewards to learn from, after the statistics and the returns so far that they move."""
        scale = self.actor.config.reward_scale
        if weights.returns is None or so_far is None:
            return weights, so_far, rollout.reward * scale
        sums, so_far = returns.running_sums(
            rollout.reward,
            rollout.done,
            rollout.valid,
            so_far,
            settings["gamma"],
            self.valuation.recurrence,
        )
        shards = self.step.shards
        moments = normalization.update_moments(weights.returns, sums, rollout.valid, shards)
        moments = normalization.with_room_for(moments, rollout.reward, rollout.valid, shards)
        reward = normalization.scaled_reward(moments, rollout.reward) * scale
        return weights._replace(returns=moments), so_far, reward

    def targets(
        self, key: Array, learner: Learner, rollout: Rollout, settings: Settings
    ) -> tuple[Learner, Batch, dict[str, Any]]:
        """Return the learner with its new state, the rollout as a batch, and the targets."""
        steps = Predecessors(rollout.obs, rollout.first, lambda x: x)
        obs = Observations._of(self.actor, rollout.obs, rollout.first)
        next_obs = Observations._after(self.actor, rollout.next_obs, rollout.valid.shape, steps)
        batch = Batch(
            obs,
            rollout.action,
            rollout.reward,
            jnp.where(rollout.terminated, 0.0, settings["gamma"]),
            next_obs,
            rollout.done,
            rollout.valid,
            self.step.shards,
            RolloutContext(rollout, self.valuation, obs, next_obs),
        )
        key, shards = jax.random.fold_in(key, AGENT_KEYS), self.step.shards
        scope = CallScope(key, rollout.valid, shards, learner.state)
        networks = Networks(self.actor, learner.weights, rollout.carry[0], None, scope)
        targets = self.agent.targets(networks, batch, key, settings)
        state = kept_state(networks, shards.max(rollout.valid.any()))
        return learner._replace(state=state), batch, targets
