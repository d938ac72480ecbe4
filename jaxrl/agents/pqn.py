"""Parallelised Q-learning (Gallici et al. 2025): Q(lambda) with no replay and no target network."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from jaxrl import extend
from jaxrl.agents.deferred import jnp, optax
from jaxrl.agents.exploration import EPSILON
from jaxrl.extend import Key

if TYPE_CHECKING:
    from jax import Array

    Arrays = dict[str, Array]


class PQN(extend.EpochAgent):
    keys = {
        "epsilon": EPSILON,
        "q_lambda": Key(0.65, "The lambda of the Q(lambda) targets.", low=0, high=1),
    }
    defaults = {
        "agent.learning_rate": {"unit": "fraction", "linear": {0: 2.5e-4, 1: 0}},
        "agent.max_grad_norm": 10,
        "network.layer_norm": True,
    }
    actions = "discrete"
    observe_first = True

    @functools.cached_property
    def policy(self) -> extend.EpsilonGreedy:
        return extend.EpsilonGreedy(self.action_space.sizes)

    def networks(self) -> extend.Network:
        return extend.Network(self.policy.heads, gains={"q": 1.0})

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.policy.noise(key, shape)

    def act(
        self, outputs: Arrays, mask: Array | None, noise: Array | None, settings: Arrays
    ) -> Array:
        return self.policy.choose(outputs, mask, noise, settings["epsilon"])

    def value(self, outputs: Arrays, mask: Array | None) -> Array:
        return self.policy.q_values(outputs, mask).max(-1)

    def targets(
        self, networks: extend.Networks, batch: extend.Batch, key: Array, settings: Arrays
    ) -> Arrays:
        """Peng's Q(lambda) (Peng and Williams 1996)."""
        _, _, next_value = networks.values(batch)
        target = batch.lambda_returns(next_value, settings["q_lambda"])
        return {"action": batch.action, "target": target}

    def loss(self, outputs: Arrays, sample: Any, settings: Arrays) -> tuple[Array, Arrays]:
        q = self.policy.q_of(outputs, sample.action)
        loss = jnp.square(q - sample.target)
        return loss, {"q_loss": loss, "q_value": q, "td_error": jnp.abs(sample.target - q)}

    def updates(self) -> list[extend.Update]:
        radam = functools.partial(optax.radam, eps=self.config.adam_epsilon)
        return [extend.Update(optimizer=radam)]
