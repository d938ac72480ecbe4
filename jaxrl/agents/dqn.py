"""Deep Q-learning (Mnih et al. 2015), plain unless the config says otherwise."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from jaxrl import extend
from jaxrl.agents.deferred import jnp
from jaxrl.agents.exploration import EPSILON
from jaxrl.extend import Key

if TYPE_CHECKING:
    from jax import Array

    Arrays = dict[str, Array]


class DQN(extend.ReplayAgent):
    keys = {
        "epsilon": EPSILON,
        "loss": Key(
            "mse",
            "`mse` (the squared error) or `huber` (half of it up to 1, linear beyond).",
            choices=("mse", "huber"),
        ),
        "double": Key(
            False, "The online network picks the next action, and the target network values it."
        ),
        "dueling": Key(False, "Separate heads for the state's value and the actions' advantages."),
    }
    actions = "discrete"

    @functools.cached_property
    def policy(self) -> extend.EpsilonGreedy:
        return extend.EpsilonGreedy(self.action_space.sizes, self.config.dueling)

    def networks(self) -> extend.Network:
        return extend.Network(self.policy.heads)

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.policy.noise(key, shape)

    def act(
        self, outputs: Arrays, mask: Array | None, noise: Array | None, settings: Arrays
    ) -> Array:
        return self.policy.choose(outputs, mask, noise, settings["epsilon"])

    def value(self, outputs: Arrays, mask: Array | None) -> Array:
        return self.policy.q_values(outputs, mask).max(-1)

    def targets(
        self,
        networks: extend.Networks,
        target_networks: extend.Networks,
        batch: extend.Batch,
        key: Array,
        settings: Arrays,
    ) -> Arrays:
        next_obs = batch.next_obs
        next_q = self.policy.q_values(target_networks(next_obs), next_obs.mask)
        if self.config.double:  # van Hasselt et al. 2016
            online_q = self.policy.q_values(networks(next_obs), next_obs.mask)
            chosen = jnp.arange(next_q.shape[-1]) == online_q.argmax(-1, keepdims=True)
            next_value = jnp.where(chosen, next_q, 0).sum(-1)
        else:
            next_value = next_q.max(-1)
        return {"action": batch.action, "target": batch.reward + batch.discount * next_value}

    def loss(self, outputs: Arrays, sample: Any, settings: Arrays) -> tuple[Array, Arrays]:
        q = self.policy.q_of(outputs, sample.action)
        error = jnp.abs(q - sample.target)
        loss = jnp.square(q - sample.target)
        if self.config.loss == "huber":
            loss = jnp.where(error < 1, 0.5 * loss, error - 0.5)
        return loss, {"q_loss": loss, "q_value": q, "td_error": error}
