"""One gradient step, the same for every agent: a masked mean of per-sample losses, then Adam."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.agents.actor import NetworkActor, flatten_params
from jaxrl.core.control import select
from jaxrl.core.reductions import Shards, masked_sum
from jaxrl.core.types import Learner, Minibatch, Outputs, Settings, Weights

Terms = dict[str, Array]
# (outputs, sample, settings) to the loss and the terms to log, for any leading axes or none.
Loss = Callable[[Outputs, Any, Settings], tuple[Array, Terms]]


class Objective(NamedTuple):
    """The sum over a minibatch of `weight` times the loss."""

    batch: Minibatch
    samples: Any  # [L, B, ...] what the loss needs beside the network's outputs
    weight: Array  # [L, B] 0 for padding
    settings: Settings


Gradient = Callable[[NetworkActor, Loss, Weights, Objective], tuple[Array, Terms]]


def autodiff(
    actor: NetworkActor, loss: Loss, weights: Weights, objective: Objective
) -> tuple[Array, Terms]:
    """The flat gradient, and the loss's terms for each sample."""
    batch, samples, weight, settings = objective
    features = actor.features(weights, batch.obs)

    def total(params: Any) -> tuple[Array, Terms]:
        outputs, _ = actor.apply(params, features, batch.first, batch.carry)
        losses, terms = loss(outputs, samples, settings)
        return (losses * weight).sum(), terms

    gradient, terms = jax.grad(total, has_aux=True)(actor.params(weights.flat))
    return flatten_params(gradient), terms


class Totals(NamedTuple):
    """What some gradient steps add up to."""

    steps: Array
    samples: Array
    terms: Array  # each term's sum over the samples, then the sum of the gradients' norms

    def plus(self, other: Totals) -> Totals:
        return jax.tree.map(jnp.add, self, other)


@dataclasses.dataclass(frozen=True)
class Descent:
    actor: NetworkActor
    optimizer: optax.GradientTransformation
    terms: tuple[str, ...]
    shards: Shards
    gradient: Gradient

    def init(self, key: Array, weights: Weights | None) -> Learner:
        weights = self.actor.init(key) if weights is None else weights
        return Learner(weights, self.optimizer.init(weights.flat))

    def nothing(self) -> Totals:
        return Totals(jnp.int32(0), jnp.int32(0), jnp.zeros(len(self.terms) + 1))

    def raw_gradient(
        self, loss: Loss, weights: Weights, batch: Minibatch, samples: Any, settings: Settings
    ) -> tuple[Array, Terms, Array]:
        """The gradient of the mean loss over the valid samples of all shards; also their number."""
        count = self.shards.sum(batch.valid.sum())
        objective = Objective(batch, samples, batch.valid / jnp.maximum(count, 1), settings)
        gradient, terms = self.gradient(self.actor, loss, weights, objective)
        return self.shards.sum(gradient), terms, count

    def step(
        self, loss: Loss, learner: Learner, batch: Minibatch, samples: Any, settings: Settings
    ) -> tuple[Learner, Totals, Terms]:
        """A minibatch with no valid sample changes nothing, not even the optimiser's clock."""
        gradient, terms, count = self.raw_gradient(loss, learner.weights, batch, samples, settings)
        sums = masked_sum(jnp.stack([terms[name] for name in self.terms], -1), batch.valid)
        return *self.apply(learner, gradient, self.shards.sum(sums), count, settings), terms

    def apply(
        self, learner: Learner, gradient: Array, sums: Array, count: Array, settings: Settings
    ) -> tuple[Learner, Totals]:
        """Step along the gradient of `count` samples, whose terms add up to `sums`."""
        norm = jnp.sqrt(jnp.square(gradient).sum())
        before = learner.weights.flat, learner.optimizer
        flat, optimizer = select(count > 0, self.move(*before, gradient, norm, settings), before)
        sums = jnp.append(sums, jnp.where(count > 0, norm, 0.0))
        learner = Learner(learner.weights._replace(flat=flat), optimizer, learner.extra)
        return learner, Totals(jnp.int32(count > 0), count, sums)

    def move(
        self, flat: Array, optimizer: Any, gradient: Array, norm: Array, settings: Settings
    ) -> tuple[Array, Any]:
        """Clipping and the optimiser. Given the norm, each weight moves on its own."""
        clipped = gradient * jnp.minimum(1.0, settings["max_grad_norm"] / (norm + 1e-12))
        direction, optimizer = self.optimizer.update(clipped, optimizer)
        return flat - settings["learning_rate"] * direction, optimizer

    def metrics(self, totals: Totals) -> dict[str, Array]:
        counts = [totals.samples] * len(self.terms) + [totals.steps]
        pairs = zip((*self.terms, "grad_norm"), totals.terms, counts, strict=True)
        return {name: jnp.stack([total, jnp.float32(count)]) for name, total, count in pairs}
