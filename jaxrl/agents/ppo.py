"""Proximal policy optimisation (Schulman et al. 2017)."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.agents.actor import NetworkActor
from jaxrl.agents.descent import Terms
from jaxrl.agents.epochs import Epochs, Lesson
from jaxrl.agents.values import Valuation
from jaxrl.config.agents import PPOConfig
from jaxrl.core.reductions import Shards, tally
from jaxrl.core.types import Learner, Outputs, Report, Rollout, Settings, Weights
from jaxrl.ops import losses, normalization, returns
from jaxrl.ops.distributions import Categorical, Gaussian

TERMS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")


class Sample(NamedTuple):
    action: Array
    mask: Array | None
    log_prob: Array  # under the policy that collected it, like `value`
    value: Array
    advantage: Array
    target: Array


@dataclasses.dataclass(frozen=True)
class PPO:
    config: PPOConfig
    actor: NetworkActor
    rule: Categorical | Gaussian
    epochs: Epochs
    valuation: Valuation

    @property
    def metrics(self) -> tuple[str, ...]:
        return (*self.epochs.metrics, "explained_variance")

    @property
    def shards(self) -> Shards:
        return self.epochs.descent.shards

    def init(self, key: Array, weights: Weights | None = None) -> Learner:
        return self.epochs.descent.init(key, weights)

    def init_memory(self, rollout: Rollout) -> Array | None:
        """Each env's discounted return so far, by whose spread rewards are normalised."""
        return jnp.zeros(rollout.valid.shape[1]) if self.config.normalize_rewards else None

    def learn(
        self,
        key: Array,
        learner: Learner,
        memory: Array | None,
        rollout: Rollout,
        settings: Settings,
        record: int = 0,
    ) -> tuple[Learner, Array | None, Report]:
        weights, memory, reward = self.scale_rewards(learner.weights, memory, rollout, settings)
        samples = self.samples(weights, rollout._replace(reward=reward), settings)
        lesson = Lesson(
            self.loss,
            samples,
            self.advantage_statistics,
            self.normalize_advantages,
            enough=lambda means: means["approx_kl"] > settings["target_kl"],
        )
        learner = learner._replace(weights=weights)
        learner, report = self.epochs.run(key, learner, rollout, lesson, settings, record)
        report.metrics["explained_variance"] = self.explained_variance(samples, rollout.valid)
        # Only now, so that collection and all epochs saw the same statistics.
        weights = self.actor.observe(learner.weights, rollout, self.shards)
        return learner._replace(weights=weights), memory, report

    def scale_rewards(
        self, weights: Weights, so_far: Array | None, rollout: Rollout, settings: Settings
    ) -> tuple[Weights, Array | None, Array]:
        if weights.returns is None or so_far is None:
            return weights, so_far, rollout.reward * self.config.reward_scale
        sums, so_far = returns.running_sums(
            rollout.reward,
            rollout.done,
            rollout.valid,
            so_far,
            settings["gamma"],
            self.valuation.recurrence,
        )
        moments = normalization.update_moments(weights.returns, sums, rollout.valid, self.shards)
        reward = rollout.reward / normalization.deviation(moments)
        reward = reward.clip(-normalization.CLIP, normalization.CLIP) * self.config.reward_scale
        return weights._replace(returns=moments), so_far, reward

    def samples(self, weights: Weights, rollout: Rollout, settings: Settings) -> Sample:
        outputs, value, next_value = self.valuation.values(self.actor, weights, rollout)
        mask = self.actor.mask(rollout.obs)
        target = returns.lambda_returns(
            rollout.reward,
            next_value,
            rollout.terminated,
            rollout.done,
            rollout.valid,
            settings["gamma"],
            settings["gae_lambda"],
            self.valuation.recurrence,
        )
        log_prob, _ = self.rule.log_prob_entropy(outputs, mask, rollout.action)
        return Sample(rollout.action, mask, log_prob, value, target - value, target)

    def advantage_statistics(self, sample: Sample, valid: Array) -> tuple[Array, Array] | None:
        """What to take from a minibatch's advantages, and what to divide them by."""
        if not self.config.normalize_advantages:
            return None
        count, mean, variance = self.shards.moments(sample.advantage, valid)
        deviation = jnp.sqrt(variance * count / jnp.maximum(count - 1, 1))
        # A lone sample would become 0, and teach nothing.
        return jnp.where(count > 1, mean, 0.0), jnp.where(count > 1, deviation + 1e-8, 1.0)

    def normalize_advantages(
        self, sample: Sample, statistics: tuple[Array, Array] | None
    ) -> Sample:
        if statistics is None:
            return sample
        return sample._replace(advantage=(sample.advantage - statistics[0]) / statistics[1])

    def loss(self, outputs: Outputs, sample: Sample, settings: Settings) -> tuple[Array, Terms]:
        clip_range = settings["clip_range"]
        log_prob, entropy = self.rule.log_prob_entropy(outputs, sample.mask, sample.action)
        log_ratio = log_prob - sample.log_prob
        ratio = jnp.exp(log_ratio)
        policy_loss = losses.clipped_surrogate(ratio, sample.advantage, clip_range)
        value = self.rule.value(outputs, sample.mask)
        if self.config.clip_value:
            value_loss = 0.5 * losses.clipped_squared(
                value, sample.value, sample.target, clip_range
            )
        else:
            value_loss = 0.5 * losses.squared(value, sample.target)
        loss = (
            policy_loss + settings["value_coef"] * value_loss - settings["entropy_coef"] * entropy
        )
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": jnp.float32(jnp.abs(ratio - 1) > clip_range),
        }

    def explained_variance(self, samples: Sample, valid: Array) -> Array:
        residual, total = (
            self.shards.moments(x, valid)[2] for x in (samples.advantage, samples.target)
        )
        return tally(1 - residual / total, total > 1e-12)
