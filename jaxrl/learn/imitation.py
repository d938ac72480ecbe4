"""The one imitation loss, by which every agent learns from a teacher and from demonstrations."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.config.schema import Config
from jaxrl.core.control import select
from jaxrl.core.distributions import Categorical, EpsilonGreedy, pick
from jaxrl.core.reductions import Shards, masked_sum
from jaxrl.core.spaces import box_size, choice_sizes, flat_action
from jaxrl.core.types import Advice, Outputs, Rollout, Settings, Weights
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor, flatten_params
from jaxrl.learn.agent import Terms
from jaxrl.learn.batch import CallScope, Networks, Observations
from jaxrl.learn.contract import EXAMPLE_BATCH, calling, refuse
from jaxrl.learn.demonstrations import Demonstrations

if TYPE_CHECKING:
    from jaxrl.learn.updates import GradientStep

ADVICE = "teacher's advice"  # among the samples, beside the agent's own targets
TEACHER_WEIGHT, OWN_WEIGHT, ACTS = (f"teacher.{key}" for key in ("weight", "own_weight", "acts"))
CLONING_WEIGHT, REPLAY_SHARE = "demonstrations.weight", "demonstrations.replay_share"
_MARGIN = 0.8  # in units of the scaled reward, as in Hester et al. 2018
PRETRAIN_STEPS = "demonstrations.pretrain_gradient_steps"


def imitation_loss(
    actor: Actor, outputs: Outputs, obs: Any, action: Array, settings: Settings
) -> Array:
    """Return how far the policy is from taking `action` `[..., A]`, for each sample.

    For logits this is the cross-entropy. For Q-values it is what the action lacks of leading by a
    margin, since a cross-entropy would drive them far from any return. For a Box it is half the
    squared error of the greedy action, so the policy's exploration is left to the agent's own loss.
    """
    space, agent, mask = actor.spec.action, actor.agent, actor.mask(obs)
    sizes, size, loss = choice_sizes(space), box_size(space), jnp.zeros(action.shape[:-1])
    if sizes:
        choices, scores = action[..., : len(sizes)].astype(jnp.int32), agent.preferences(outputs)
        if "policy" in scores:
            logits = {"policy": scores["policy"][..., : sum(sizes)]}
            loss -= Categorical(sizes).log_prob_entropy(logits, mask, choices)[0]
        else:
            joint = EpsilonGreedy(sizes)
            values, index = joint.q_values(scores, mask), joint.index_of(choices)
            others = jnp.arange(values.shape[-1]) != index[..., None]
            loss += (values + _MARGIN * others).max(-1) - pick(values, index)
    if size:
        own, wanted = agent.act(outputs, mask, None, settings)[..., -size:], action[..., -size:]
        if getattr(space, "squashed", False):
            own, wanted = jnp.tanh(own), jnp.tanh(wanted)
        loss += 0.5 * jnp.square(own - wanted).sum(-1)
    return loss


class Shown(NamedTuple):
    """Windows of demonstrations `[L, B, ...]`, with the carry `[B, C]` at their starts."""

    steps: Rollout
    carry: Array

    @classmethod
    def draw(
        cls,
        actor: Actor,
        weights: Weights,
        data: Demonstrations,
        key: Array,
        shape: tuple[int, ...],
    ) -> Shown:
        starts = data.starts(key, shape[1])
        return cls(data.window(starts, shape[0]), data.carry(actor, weights, starts, shape[0]))

    def cloning_loss(
        self, actor: Actor, params: Any, weights: Weights, settings: Settings
    ) -> Array:
        """Return the mean imitation loss, with the Flax `params` in place of those in `weights`."""
        steps = self.steps
        outputs, _ = actor.apply(
            params, actor.features(weights, steps.obs), steps.first, self.carry
        )
        return self.mean_loss(actor, outputs, settings)

    def mean_loss(self, actor: Actor, outputs: Outputs, settings: Settings) -> Array:
        steps = self.steps
        losses = imitation_loss(actor, outputs, steps.obs, steps.action, settings)
        return masked_sum(losses, steps.valid) / steps.valid.sum()


@dataclasses.dataclass(frozen=True)
class Imitation:
    """What a teacher and demonstrations change in the loss of one update."""

    shards: Shards
    on_policy: bool  # the agent's own loss must leave out the steps that the teacher took
    taught: bool  # like the next, only in the update that trains the acting network
    clones: bool

    @property
    def terms(self) -> tuple[str, ...]:
        return ("imitation_loss",) * self.taught + ("cloning_loss",) * self.clones

    def hold(self, outputs: Outputs, advice: Advice) -> Outputs:
        """Cut the gradient at the teacher's steps, where a probability ratio can overflow."""
        if not self.on_policy:
            return outputs
        lead = advice.taken.shape
        return {
            name: select(advice.taken, lax.stop_gradient(x), x) if x.shape[:-1] == lead else x
            for name, x in outputs.items()
        }

    def own_part(
        self, result: tuple[Array, Terms], advice: Advice, valid: Array
    ) -> tuple[Array, Terms]:
        """Weigh the agent's loss and terms `[L, B]`, so that their means are over its own steps."""
        if not self.on_policy:
            return result
        count, own = self.shards.sum((valid.sum(), (valid & ~advice.taken).sum()))
        scale = count / jnp.maximum(own, 1)
        return jax.tree.map(lambda x: jnp.where(advice.taken, 0.0, x * scale), result)


def with_imitation(config: Config, step: GradientStep) -> GradientStep:
    """Return a gradient step with the losses of the config's teacher and demonstrations."""
    actor, settings, updates = step.actor, config.settings, list(step.updates)
    if not (config.teacher or config.demonstrations):
        return step
    key = "teacher" if config.teacher else "demonstrations"
    acting = next((x for x in updates if actor.acting in x.loss.trained), None)
    if acting is None:
        raise ConfigError.at(key, f"{config.agent.label} does not train the network that acts.")
    _try_loss(config, actor)
    on_policy = config.agent.regime == "epochs" and ACTS in settings
    for index, update in enumerate(updates):
        wanted = (
            update is acting and name in settings for name in (TEACHER_WEIGHT, CLONING_WEIGHT)
        )
        imitation = Imitation(step.shards, on_policy, *wanted)
        if twice := {*imitation.terms} & {*step.metric_names}:
            raise ConfigError.at(
                key, f"this logs {min(twice)}, and so does the agent. Rename that."
            )
        if on_policy or imitation.terms:
            loss = dataclasses.replace(update.loss, imitation=imitation)
            updates[index] = dataclasses.replace(
                update, loss=loss, terms=update.terms + imitation.terms
            )
    return dataclasses.replace(step, updates=tuple(updates))


def _try_loss(config: Config, actor: Actor) -> None:
    """Refuse an agent whose outputs give no preferences among its choices."""
    lead, flat = (1, EXAMPLE_BATCH), flat_action(actor.spec.action)

    def loss(weights: Weights) -> Array:
        obs, carry = actor.spec.zeros(*lead), jnp.zeros((lead[1], actor.carry_size))
        outputs, _ = actor.unroll(weights, obs, jnp.ones(lead, bool), carry)
        if choice_sizes(actor.spec.action) and not {"policy", "q"} & {
            *actor.agent.preferences(outputs)
        }:
            refuse(
                actor.agent,
                'preferences gives neither logits as "policy" nor values as "q", so there is '
                "nothing to imitate with. Define that method.",
            )
        settings = dict.fromkeys(config.settings, jnp.float32(1))
        return imitation_loss(
            actor, outputs, obs, jnp.zeros((*lead, flat.size), flat.dtype), settings
        )

    with calling(actor.agent, "preferences(outputs), or the imitation loss on its result,"):
        jax.eval_shape(loss, actor.weight_shapes)


@dataclasses.dataclass(frozen=True, eq=False)
class Pretraining:
    """Behaviour cloning before the first env step."""

    actor: Actor
    shape: tuple[int, int]  # of a minibatch, `(L, B)`
    unrecorded: tuple[str, ...]  # the inputs with statistics that the demonstrations lack

    def __call__(
        self, weights: Weights, data: Demonstrations, key: Array, settings: Settings
    ) -> Weights:
        """Return the cloned weights. The demonstrations first join the observation statistics."""
        import optax

        actor, adam = self.actor, optax.adam(settings["demonstrations.pretrain_learning_rate"])
        everything = Rollout._make([None] * len(Rollout._fields))._replace(
            obs=data.obs, valid=data.age >= 0
        )
        seen = actor.observe(weights, everything, Shards(), {}).observations
        weights = weights._replace(
            observations=seen | {k: weights.observations[k] for k in self.unrecorded}
        )

        def step(index: Array, loop: tuple[Array, Any]) -> tuple[Array, Any]:
            now = weights._replace(flat=loop[0])
            shown = Shown.draw(actor, now, data, jax.random.fold_in(key, index), self.shape)
            scope = CallScope(
                jax.random.fold_in(key, index), shown.steps.valid, trained=(actor.acting,)
            )

            def loss(flat: Array) -> tuple[Array, Any]:
                networks = Networks(actor, now._replace(flat=flat), shown.carry, None, scope)
                outputs = networks(Observations._of(actor, shown.steps.obs, shown.steps.first))
                return shown.mean_loss(actor, outputs, settings), networks._params

            gradient, moved = jax.grad(loss, has_aux=True)(now.flat)
            change, state = adam.update(gradient, loop[1])
            after = actor.by_network(actor.params(now.flat + change))
            settled = {
                name: x.settled(after[name], moved[name]) for name, x in actor.models.items()
            }
            return flatten_params(settled), state

        count, start = jnp.int32(settings[PRETRAIN_STEPS]), (weights.flat, adam.init(weights.flat))
        return weights._replace(flat=lax.fori_loop(0, count, step, start)[0])
