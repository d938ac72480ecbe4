"""What the training loop asks of a regime, which decides when and on what an agent learns."""

from __future__ import annotations

import abc
import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Learner, Minibatch, Report, Rollout, Settings, Weights

if TYPE_CHECKING:
    from jaxrl.learn.actor import Actor
    from jaxrl.learn.updates import GradientStep, StepSums

Memory = Any  # a tree of arrays that a regime keeps between iterations, such as replay
Due = Any  # a tree of arrays in which a regime notes what one iteration is to do


class Regime(abc.ABC):
    """Pure functions for one member, which the loop calls for a block of `K` iterations.

    It calls `plan` once, `train` for each iteration, and then `report` and `moved_on`.
    """

    @property
    @abc.abstractmethod
    def metrics(self) -> tuple[str, ...]:
        """The names of the values that it logs."""

    if TYPE_CHECKING:

        @property
        def step(self) -> GradientStep:
            """The agent's gradient step. A subclass has it as a field."""

    def with_step(self, step: GradientStep) -> Regime:
        """Return the same regime with another gradient step."""
        return dataclasses.replace(self, step=step)  # type: ignore[type-var]

    @property
    def parts(self) -> tuple[Regime, ...]:
        """The regimes that have a gradient step: this one, or those of a game's teams."""
        return (self,)

    @property
    def actor(self) -> Actor:
        return self.step.actor

    @property
    def undoes_faults(self) -> bool:
        """Whether `train` itself takes back an update of the weights that is not finite."""
        return False

    def init(self, key: Array, weights: Weights | None, settings: Settings) -> Learner:
        """Make a new learner, with random weights unless some are given."""
        return self.step.init(key, weights, settings)

    @abc.abstractmethod
    def init_memory(self, rollout: Rollout) -> Memory:
        """Make the memory for rollouts of these shapes.

        It is updated in place and never selected over, so invalid steps must leave it as it is.
        Each leaf has at least one axis, the first of which is split over env shards.
        """

    @abc.abstractmethod
    def plan(
        self, keys: Array, learner: Learner, memory: Memory, rollout: Rollout, steps: Array
    ) -> Due:
        """Work out what falls due in each of the next `K` iterations, `[K, ...]`.

        They have the random `keys` `[K]`, and rollouts of this shape with `steps` `[K]` env steps.
        """

    @abc.abstractmethod
    def train(
        self,
        due: Due,
        active: Array,
        learner: Learner,
        memory: Memory,
        rollout: Rollout,
        settings: Settings,
        share: Array | float,
        record: int = 0,
    ) -> tuple[Learner, Memory, StepSums, Minibatch | None]:
        """Do what is due in one iteration, and leave the clocks as they are.

        Args:
            due: This iteration's part of the `plan`.
            active: If false, the rollout has no valid step and nothing is due.
            learner: The weights and the optimiser.
            memory: As `init_memory` describes it.
            rollout: The iteration's experience, `[T, N, ...]`.
            settings: The iteration's traced numbers.
            share: Below 1 if a budget cut the rollout short, to that share of its steps. The
                weights must then move in proportion.
            record: The number of epochs whose minibatches are to be returned.

        Returns:
            The learner, the memory, sums whose `terms` are all finite if the losses were, and the
            recorded minibatches `[epochs, minibatches, L, B, ...]`.
        """

    @abc.abstractmethod
    def report(self, due: Due, sums: StepSums) -> Report:
        """Turn the sums of one call of `train` into counts and metrics."""

    def as_stored(self, memory: Memory, rollout: Rollout) -> Memory:
        """Turn a memory `[...]` that is laid out for derivatives into what a run holds."""
        return memory

    def moved_on(
        self, learner: Learner, memory: Memory, rollout: Rollout, steps: Array
    ) -> tuple[Learner, Memory]:
        """Set the clocks forward by the env `steps` of the iterations that were trained."""
        return learner, memory

    def learn(
        self,
        key: Array,
        learner: Learner,
        memory: Memory,
        rollout: Rollout,
        settings: Settings,
        record: int = 0,
        share: Array | float = 1.0,
    ) -> tuple[Learner, Memory, Report]:
        """Learn from one given rollout, as the checks of agents and of kernels do."""
        steps = rollout.valid.sum()
        due = jax.tree.map(
            lambda x: x[0], self.plan(key[None], learner, memory, rollout, steps[None])
        )
        learner, memory, sums, batches = self.train(
            due, jnp.array(True), learner, memory, rollout, settings, share, record
        )
        report = self.report(due, sums)._replace(minibatches=batches)
        return *self.moved_on(learner, memory, rollout, steps), report
