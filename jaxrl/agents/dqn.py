"""Deep Q-learning (Mnih et al. 2015), plain unless the config says otherwise."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from jaxrl import extend
from jaxrl.agents.deferred import jnp
from jaxrl.agents.exploration import EPSILON
from jaxrl.agents.value_heads import DISTRIBUTION_KEYS, RANGE_WARNING, ValueHead, value_head
from jaxrl.extend import Key

if TYPE_CHECKING:
    from jax import Array

    Arrays = dict[str, Array]


class DQN(extend.ReplayAgent):
    keys = {
        "epsilon": EPSILON,
        "loss": Key(
            "mse",
            "`mse` (the squared error) or `huber` (half of it up to 1, linear beyond). A "
            "`distribution` has a loss of its own.",
            choices=("mse", "huber"),
            needs=("agent.distribution: null", lambda agent: not agent.config.distribution),
        ),
        "double": Key(
            False, "The online network picks the next action, and the target network values it."
        ),
        "dueling": Key(
            False, "Separate heads for the state's value and the actions' advantages.", carried=True
        ),
        **DISTRIBUTION_KEYS,
    }
    actions = "discrete"
    warn_above = RANGE_WARNING

    @functools.cached_property
    def policy(self) -> extend.EpsilonGreedy:
        return extend.EpsilonGreedy(self.action_space.sizes)

    @functools.cached_property
    def head(self) -> ValueHead:
        return value_head(self.config, huber=self.config.loss == "huber")

    def networks(self) -> extend.Network:
        heads = {"q": self.policy.heads["q"] * self.head.size}
        return extend.Network(heads | ({"value": self.head.size} if self.config.dueling else {}))

    def predictions(self, outputs: Arrays) -> Array:
        """What the network predicts for each action, `[..., actions, K]`."""
        q = outputs["q"].reshape(*outputs["q"].shape[:-1], -1, self.head.size)
        if self.config.dueling:  # Wang et al. 2016, equation 9
            q = outputs["value"][..., None, :] + q - q.mean(-2, keepdims=True)
        return q

    def q_values(self, outputs: Arrays, mask: Array | None) -> Array:
        return self.policy.q_values({"q": self.head.mean(self.predictions(outputs))}, mask)

    def prediction_for(self, outputs: Arrays, index: Array) -> Array:
        """What the network predicts for the action with this index, `[..., K]`."""
        q = self.predictions(outputs)
        return jnp.where(jnp.arange(q.shape[-2])[:, None] == index[..., None, None], q, 0).sum(-2)

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.policy.noise(key, shape)

    def act(
        self, outputs: Arrays, mask: Array | None, noise: Array | None, settings: Arrays
    ) -> Array:
        q = self.q_values(outputs, None)
        return self.policy.choose({"q": q}, mask, noise, settings["epsilon"])

    def value(self, outputs: Arrays, mask: Array | None) -> Array:
        return self.q_values(outputs, mask).max(-1)

    def preferences(self, outputs: Arrays) -> Arrays:
        return {"q": self.q_values(outputs, None)}

    def targets(
        self,
        networks: extend.Networks,
        target_networks: extend.Networks,
        batch: extend.Batch,
        key: Array,
        settings: Arrays,
    ) -> Arrays:
        obs, outputs = batch.next_obs, target_networks(batch.next_obs)
        if self.config.double or self.config.distribution:
            judge = networks(obs) if self.config.double else outputs  # van Hasselt et al. 2016
            next_q = self.prediction_for(outputs, self.q_values(judge, obs.mask).argmax(-1))
        else:
            next_q = self.value(outputs, obs.mask)[..., None]
        return {"action": batch.action, **self.head.targets(next_q, batch.reward, batch.discount)}

    def loss(self, outputs: Arrays, sample: Any, settings: Arrays) -> tuple[Array, Arrays]:
        chosen = self.prediction_for(outputs, self.policy.index_of(sample.action))
        return self.head.loss(chosen, sample)
