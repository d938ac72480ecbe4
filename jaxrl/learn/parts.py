"""Which of an agent's weights are its actor, and which its critic."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl.config.schema import Config
from jaxrl.errors import ConfigError
from jaxrl.learn.actor import Actor, parameter_shapes

if TYPE_CHECKING:
    from jaxrl.learn.updates import GradientStep

ACTOR, CRITIC = "actor", "critic"


def actor_parameters(actor: Actor) -> set[str]:
    """Return the paths of the parameters on which an action depends. The rest are the critic.

    A network without heads, such as SAC's temperature, counts as a part of the actor.
    """

    def act(params: Any) -> Any:
        obs, first = actor.spec.zeros(2, 1), jnp.zeros((2, 1), bool)
        carry, noise = jnp.zeros((1, actor.carry_size)), actor.noise(jax.random.key(0), first.shape)
        outputs, _ = actor.apply(params, actor.encoded(obs, {}), first, carry)
        settings = dict.fromkeys(actor.config.settings, jnp.float32(1))
        return actor.choose(outputs, obs, noise, settings)

    used = dce_jaxpr(jax.make_jaxpr(act)(actor.shapes).jaxpr, [True])[1]
    bare = tuple(f"{name}/" for name, model in actor.models.items() if not model.heads)
    pairs = zip(parameter_shapes(actor.shapes), used, strict=True)
    return {path for path, read in pairs if read or path.startswith(bare)}


def with_frozen_actor(config: Config, step: GradientStep) -> GradientStep:
    """Return a gradient step that holds the actor still during `agent.critic_warmup_env_steps`."""
    if not config.agent.critic_warmup_env_steps:
        return step
    own, layers = actor_parameters(step.actor), parameter_shapes(step.actor.shapes)
    if own == layers.keys():
        raise ConfigError.at(
            "agent.critic_warmup_env_steps",
            f"all the weights of {config.agent.label} choose its actions, so it has no critic to "
            "warm up. Remove this key.",
        )
    frozen = np.concatenate([np.full(shape, path in own).ravel() for path, shape in layers.items()])
    updates = tuple(dataclasses.replace(update, frozen=frozen) for update in step.updates)
    return dataclasses.replace(step, updates=updates)
