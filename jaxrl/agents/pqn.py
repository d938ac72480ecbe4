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
        "mix": Key(
            "none",
            "With several players: `sum` trains the sum of a team's values on its mean reward, "
            "which is VDN (Sunehag et al. 2018).",
            choices=("none", "sum"),
            needs=("a team of several players", lambda agent: agent.team_size > 1),
        ),
    }
    defaults = {
        "agent.learning_rate": {"unit": "fraction", "linear": {0: 2.5e-4, 1: 0}},
        "agent.max_grad_norm": 10,
        "network.layer_norm": True,
    }
    actions = "discrete"
    observe_first = True

    @staticmethod
    def learns_from_teams(config: Any) -> bool:
        return config.mix == "sum"

    @property
    def sums_values(self) -> bool:
        return self.team_size > 1 and self.learns_from_teams(self.config)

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
        acts = {"acts": batch.valid} if self.sums_values else {}
        return {"action": batch.action, "target": target, **acts}

    def team_sum(self, values: Array, acts: Array) -> Array:
        """Give each player the sum over those of its team who act."""
        own = jnp.where(acts, values, 0).reshape(*acts.shape[:-1], -1, self.team_size)
        return jnp.repeat(own.sum(-1), self.team_size, -1)

    def loss(self, outputs: Arrays, sample: Any, settings: Arrays) -> tuple[Array, Arrays]:
        q, target = self.policy.q_of(outputs, sample.action), sample.target
        if self.sums_values:  # returns are linear, so the players' targets sum to the team's
            q, target = self.team_sum(q, sample.acts), self.team_sum(target, sample.acts)
        loss = jnp.square(q - target)
        return loss, {"q_loss": loss, "q_value": q, "td_error": jnp.abs(target - q)}

    def updates(self) -> list[extend.Update]:
        radam = functools.partial(optax.radam, eps=self.config.adam_epsilon)
        return [extend.Update(optimizer=radam)]
