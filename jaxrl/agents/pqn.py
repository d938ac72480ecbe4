"""Parallelised Q-learning (Gallici et al. 2025): Q(lambda) with no replay and no target network."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.agents.actor import NetworkActor
from jaxrl.agents.descent import Terms
from jaxrl.agents.epochs import Epochs, Lesson
from jaxrl.agents.values import Valuation
from jaxrl.config.agents import PQNConfig
from jaxrl.core.types import Learner, Outputs, Report, Rollout, Settings, Weights
from jaxrl.ops import losses, returns
from jaxrl.ops.distributions import EpsilonGreedy

TERMS = ("q_loss", "q_value", "td_error")


class Sample(NamedTuple):
    action: Array
    target: Array


@dataclasses.dataclass(frozen=True)
class PQN:
    config: PQNConfig
    actor: NetworkActor
    rule: EpsilonGreedy
    epochs: Epochs
    valuation: Valuation

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.epochs.metrics

    def init(self, key: Array, weights: Weights | None = None) -> Learner:
        return self.epochs.descent.init(key, weights)

    def init_memory(self, rollout: Rollout) -> None:
        return None

    def learn(
        self,
        key: Array,
        learner: Learner,
        memory: None,
        rollout: Rollout,
        settings: Settings,
        record: int = 0,
    ) -> tuple[Learner, None, Report]:
        weights = self.actor.observe(learner.weights, rollout, self.epochs.descent.shards)
        lesson = Lesson(self.loss, Sample(rollout.action, self.targets(weights, rollout, settings)))
        learner = learner._replace(weights=weights)
        learner, report = self.epochs.run(key, learner, rollout, lesson, settings, record)
        return learner, memory, report

    def targets(self, weights: Weights, rollout: Rollout, settings: Settings) -> Array:
        return returns.lambda_returns(
            rollout.reward * self.config.reward_scale,
            self.valuation.values(self.actor, weights, rollout).next_value,
            rollout.terminated,
            rollout.done,
            rollout.valid,
            settings["gamma"],
            settings["q_lambda"],
            self.valuation.recurrence,
        )

    def loss(self, outputs: Outputs, sample: Sample, settings: Settings) -> tuple[Array, Terms]:
        q = self.rule.q_of(outputs, sample.action)
        loss = losses.squared(q, sample.target)
        return loss, {"q_loss": loss, "q_value": q, "td_error": jnp.abs(sample.target - q)}
