"""One gradient step, the same in both regimes: each update's mean loss, clipping and optimiser."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.config.agents import ACTOR_FROZEN
from jaxrl.core.control import for_any_member, select
from jaxrl.core.differentiation import finite, off_zero, with_safe_roots
from jaxrl.core.reductions import Shards, masked_sum
from jaxrl.core.types import Advice, Learner, Minibatch, Settings, Weights
from jaxrl.learn.actor import Actor, flatten_params, unflatten_params
from jaxrl.learn.agent import Terms
from jaxrl.learn.batch import CallScope
from jaxrl.learn.contract import calling
from jaxrl.learn.demonstrations import Demonstrations
from jaxrl.learn.imitation import ADVICE, CLONING_WEIGHT, Shown
from jaxrl.learn.losses import Loss
from jaxrl.learn.steering import Steering

if TYPE_CHECKING:
    from jaxrl.learn.optimizers import Optimizer

# Keys for an agent's own draws are folded in from here up, clear of epochs and gradient steps.
AGENT_KEYS = 2**31
_CLOCK = "steps"  # beside the optimisers' states: gradient steps, modulo the updates' periods

# Each network's parameters before a step, with the running statistics as they are after it.
Moved = dict[str, Any] | None


class Objective(NamedTuple):
    """The sum over a minibatch of `weight` times the loss."""

    batch: Minibatch
    samples: dict[str, Any]  # [L, B, ...] from the agent's `targets`
    weight: Array  # [L, B] 0 for padding
    settings: Settings
    shown: Shown | None = None  # the demonstrations to clone
    state: dict[str, Array] | None = None  # the agent's own


# A kernel in place of autodiff: (actor, loss on outputs, weights, objective) to gradient and terms.
GradientKernel = Callable[[Actor, Any, Weights, Objective], tuple[Array, Terms]]


class StepSums(NamedTuple):
    """What some gradient steps add up to."""

    steps: Array
    samples: Array
    # For each update: each term's sum over the samples, the sum of the gradients' norms, and if it
    # skips steps, the samples and the steps that it took.
    terms: Array

    def plus(self, other: StepSums) -> StepSums:
        return jax.tree.map(jnp.add, self, other)


@dataclasses.dataclass(frozen=True, eq=False)
class BoundUpdate:
    """An agent's `Update`, with its networks, its loss and its optimiser looked up."""

    name: str  # empty if it is the only one
    loss: Loss
    optimizer: Optimizer
    learning_rate: str
    every: int
    terms: tuple[str, ...] = ()  # what its loss logs
    frozen: np.ndarray | None = None  # [W] the weights that stay while the actor is frozen

    @functools.cached_property
    def _spans(self) -> dict[str, slice]:
        """Where each network lies in the flat vector."""
        shapes = self.loss.actor.by_network(self.loss.actor.shapes)
        sizes = {
            name: sum(x.size for x in jax.tree.leaves(shapes[name])) for name in sorted(shapes)
        }
        ends = zip(sizes.items(), itertools.accumulate(sizes.values()), strict=True)
        return {name: slice(end - size, end) for (name, size), end in ends}

    def own_weights(self, flat: Array) -> Array:
        if len(self.loss.trained) == len(self._spans):
            return flat
        return jnp.concatenate([flat[self._spans[name]] for name in sorted(self.loss.trained)])

    def with_own_weights(self, flat: Array, own: Array) -> Array:
        if len(self.loss.trained) == len(self._spans):
            return own
        parts = []
        for name, span in self._spans.items():
            size = (span.stop - span.start) * (name in self.loss.trained)
            parts.append(own[:size] if size else flat[span])
            own = own[size:]
        return jnp.concatenate(parts)

    def gradient(
        self, weights: Weights, objective: Objective, key: Array, shards: Shards
    ) -> tuple[Array, Terms, Moved]:
        """Return the flat gradient of its own weights, each sample's terms, and the statistics."""
        batch, samples, weight, settings, shown, state = objective
        params = self.loss.actor.by_network(self.loss.actor.params(weights.flat))

        def total(own: dict[str, Any]) -> tuple[Array, Any]:
            scope = CallScope(key, shards=shards, state=state)
            losses, *rest = self.loss(params | own, weights, batch, samples, scope, settings, shown)
            return (losses * weight).sum(), rest

        own = {name: params[name] for name in self.loss.trained}
        gradient, (terms, moved) = jax.grad(total, has_aux=True)(own)
        return flatten_params(gradient), terms, moved

    def settled(self, own: Array, moved: Moved) -> Array:
        """Put the statistics into its own weights after a step."""
        actor, names = self.loss.actor, self.loss.trained
        if moved is None or not any(actor.models[name].kept.places for name in names):
            return own
        params = unflatten_params(
            {name: actor.by_network(actor.shapes)[name] for name in names}, own
        )
        return flatten_params(
            {name: actor.models[name].settled(params[name], moved[name]) for name in names}
        )

    def move(
        self, own: Array, state: Any, gradient: Array, norm: Array, settings: Settings
    ) -> tuple[Array, Any]:
        """Clip a gradient of that norm, and let the optimiser step along it."""
        clipped = gradient * jnp.minimum(1.0, finite(settings["max_grad_norm"]) / (norm + 1e-12))
        rate = settings[self.learning_rate]
        return with_safe_roots(lambda: self.optimizer.step(own, state, clipped, rate))

    def apply(
        self,
        flat: Array,
        state: Any,
        gradient: Array,
        wanted: Array,
        settings: Settings,
        moved: Moved,
    ) -> tuple[Array, Any, Array]:
        """All weights and the optimiser's state after a step, if it is wanted; and the norm."""
        norm = jnp.sqrt(off_zero(jnp.square(gradient).sum()))
        before = self.own_weights(flat), state
        own, state = self.move(*before, gradient, norm, settings)
        own, state = select(wanted, (self.settled(own, moved), state), before)
        after = self.with_own_weights(flat, own)
        if self.frozen is not None:  # the optimiser still sees their gradients, and so starts warm
            after = jnp.where(self.frozen & (settings[ACTOR_FROZEN] > 0), flat, after)
        return after, state, jnp.where(wanted, norm, 0.0)


@dataclasses.dataclass(frozen=True)
class GradientStep:
    """An agent's updates, made in order on one minibatch."""

    actor: Actor
    updates: tuple[BoundUpdate, ...]
    shards: Shards
    kernel: GradientKernel | None = None
    keeps_obs: bool = False  # the extra loss reads `sample.obs`
    steering: Steering | None = None  # its factor is then `Learner.extra`
    demonstrations: Demonstrations | None = None  # within a trace; see `TrainingSetup.given`

    @property
    def _lone(self) -> bool:
        """Whether `Learner.optimizer` is one optimiser's state. Otherwise it is a dict of them."""
        return len(self.updates) == 1 and self.updates[0].every == 1

    def init(self, key: Array, weights: Weights | None, settings: Settings) -> Learner:
        weights = self.actor.init(key) if weights is None else weights
        states = {
            update.name: update.optimizer.init(
                update.own_weights(weights.flat), settings[update.learning_rate]
            )
            for update in self.updates
        }
        optimizer = states[""] if self._lone else states | {_CLOCK: jnp.int32(0)}
        return Learner(
            weights, optimizer, jnp.float32(1) if self.steering else None, self.first_state()
        )

    def first_state(self) -> dict[str, Array] | None:
        agent = self.actor.agent
        with calling(agent, "first_state(), which must give a flat dict of numbers or arrays,"):
            return {
                name: jnp.asarray(x, jnp.float32) for name, x in agent.first_state().items()
            } or None

    def steered(self, learner: Learner, settings: Settings) -> Settings:
        """The settings with the learning rates that the next step takes."""
        if self.steering is None:
            return settings
        keys = {"learning_rate", *(update.learning_rate for update in self.updates)}
        return settings | {key: settings[key] * learner.extra for key in keys}

    def steer(self, learner: Learner, sums: StepSums, settings: Settings) -> Learner:
        """The learner with its learning rates steered by one gradient step's sums."""
        if self.steering is None:
            return learner
        total, count = self.metrics(sums)[self.steering.term]
        return learner._replace(
            extra=self.steering.next_factor(learner.extra, total, count, settings)
        )

    def nothing(self) -> StepSums:
        size = sum(len(update.terms) + 1 + 2 * (update.every > 1) for update in self.updates)
        return StepSums(jnp.int32(0), jnp.int32(0), jnp.zeros(size))

    def samples(
        self, targets: dict[str, Any], obs: Any, advice: Advice | None = None
    ) -> dict[str, Any]:
        """What the losses get as their sample."""
        more = {ADVICE: advice} if advice else {}
        return ({"obs": obs} if self.keeps_obs else {}) | targets | more

    def __call__(
        self,
        learner: Learner,
        batch: Minibatch,
        samples: dict[str, Any],
        key: Array,
        settings: Settings,
        importance: Array | None = None,
    ) -> tuple[Learner, StepSums, Terms]:
        """Step along the mean loss over the valid samples of all shards.

        A minibatch with no valid sample changes nothing, not even an optimiser's clock. The terms
        are for each sample, from the updates that run on every step.
        """
        count = self.shards.sum(batch.valid.sum())
        weight = batch.valid / jnp.maximum(count, 1)
        weight = weight if importance is None else weight * importance
        objective = Objective(batch, samples, weight, settings, state=learner.state)
        if self.demonstrations and CLONING_WEIGHT in settings:
            own_key = jax.random.fold_in(key, AGENT_KEYS - 1)
            shown = Shown.draw(
                self.actor, learner.weights, self.demonstrations, own_key, weight.shape
            )
            objective = objective._replace(shown=shown)
        if self._lone:
            gradient, sums, terms, moved = self.gradient(0, learner.weights, objective, key)
            return *self.apply(learner, gradient, sums, count, settings, moved), terms
        objective = objective._replace(settings=self.steered(learner, settings))
        weights, states, all_sums, terms = learner.weights, dict(learner.optimizer), [], {}
        for index, update in enumerate(self.updates):
            due = (count > 0) & (states[_CLOCK] % update.every == 0)
            run = functools.partial(self._one, index, weights, objective, key, due)
            if update.every == 1:
                flat, states[update.name], sums, more = run(states[update.name])
                terms |= more
            else:
                nothing = weights.flat, states[update.name], jnp.zeros(len(update.terms) + 1)
                flat, states[update.name], sums = lax.cond(
                    for_any_member(due), lambda x, run=run: run(x[1])[:3], lambda x: x, nothing
                )
                sums = jnp.append(sums, jnp.float32(jnp.stack([count * due, due])))
            weights = weights._replace(flat=flat)
            all_sums.append(sums)
        period = math.lcm(*(update.every for update in self.updates))
        states[_CLOCK] = (states[_CLOCK] + (count > 0)) % period
        totals = StepSums(jnp.int32(count > 0), count, jnp.concatenate(all_sums))
        return learner._replace(weights=weights, optimizer=states), totals, terms

    def _one(
        self, index: int, weights: Weights, objective: Objective, key: Array, due: Array, state: Any
    ) -> tuple[Array, Any, Array, Terms]:
        gradient, sums, terms, moved = self.gradient(index, weights, objective, key)
        flat, state, norm = self.updates[index].apply(
            weights.flat, state, gradient, due, objective.settings, moved
        )
        return flat, state, jnp.append(jnp.where(due, sums, 0.0), norm), terms

    def gradient(
        self, index: int, weights: Weights, objective: Objective, key: Array
    ) -> tuple[Array, Array, Terms, Moved]:
        """One update's gradient and its terms' sums over all shards, and its other results."""
        update, valid, moved = self.updates[index], objective.batch.valid, None
        if self.kernel is not None:
            gradient, terms = self.kernel(self.actor, update.loss.on_outputs, weights, objective)
        else:
            if update.loss.function is not None:
                key = jax.random.fold_in(key, AGENT_KEYS + 1 + index)
            gradient, terms, moved = update.gradient(weights, objective, key, self.shards)
        columns = [terms[name] for name in update.terms]
        sums = masked_sum(jnp.stack(columns, -1), valid) if columns else jnp.zeros(0)
        return self.shards.sum(gradient), self.shards.sum(sums), terms, moved

    def apply(
        self,
        learner: Learner,
        gradient: Array,
        sums: Array,
        count: Array,
        settings: Settings,
        moved: Moved = None,
    ) -> tuple[Learner, StepSums]:
        """A lone update's step along the gradient of `count` samples, whose terms add to `sums`."""
        settings = self.steered(learner, settings)
        flat, state, norm = self.updates[0].apply(
            learner.weights.flat, learner.optimizer, gradient, count > 0, settings, moved
        )
        learner = learner._replace(weights=learner.weights._replace(flat=flat), optimizer=state)
        return learner, StepSums(jnp.int32(count > 0), count, jnp.append(sums, norm))

    @property
    def metric_names(self) -> tuple[str, ...]:
        return tuple(
            name
            for update in self.updates
            for name in (*update.terms, f"{update.loss.prefix}grad_norm")
        )

    def metrics(self, sums: StepSums) -> dict[str, tuple[Array, Array]]:
        """Each metric's total and its count."""
        found: dict[str, tuple[Array, Array]] = {}
        entries = (sums.terms[index] for index in itertools.count())
        for update in self.updates:
            totals, norms = {name: next(entries) for name in update.terms}, next(entries)
            samples, steps = sums.samples, sums.steps
            if update.every > 1:
                samples, steps = next(entries), next(entries)
            found |= {name: (total, samples) for name, total in totals.items()}
            found[f"{update.loss.prefix}grad_norm"] = norms, steps
        return found

    def tallies(self, sums: StepSums) -> dict[str, Array]:
        """Each metric as `[total, count]`."""
        pairs = self.metrics(sums).items()
        return {name: jnp.stack([total, jnp.float32(count)]) for name, (total, count) in pairs}
