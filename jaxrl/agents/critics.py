"""What SAC and TD3 share: an actor beside several critics, of which the lowest counts."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from jaxrl import extend
from jaxrl.agents.deferred import jnp
from jaxrl.agents.value_heads import DISTRIBUTION_KEYS, RANGE_WARNING, ValueHead, value_head
from jaxrl.extend import Key

if TYPE_CHECKING:
    from jax import Array

    Arrays = dict[str, Array]


class ClippedDoubleQ(extend.ReplayAgent):
    """Clipped double Q-learning (Fujimoto et al. 2018), for any number of critics."""

    keys = {
        "critic_learning_rate": Key(3e-4, "The step size of the critics.", low=0),
        "num_critics": Key(2, "The critics. A target takes the lowest of them.", low=1, high=100),
        "actor_every_updates": Key(2, "The gradient steps for each step of the actor.", low=1),
        **DISTRIBUTION_KEYS,
    }
    defaults = {
        "agent.learning_rate": 3e-4,
        "agent.replay_capacity": 1_000_000,
        "agent.batch_size": 256,
        "agent.random_warmup": True,
        "agent.env_steps_per_update": 1,
        "agent.target_tau": 0.005,
        "network.hidden": (256, 256),
    }
    actions = "bounded"
    warn_above = RANGE_WARNING
    critic_weight = 1.0  # of each critic's loss

    @functools.cached_property
    def head(self) -> ValueHead:
        return value_head(self.config)

    @functools.cached_property
    def critics(self) -> dict[str, extend.Network]:
        critic = extend.Network({"q": self.head.size}, inputs=self.action_space.size, critic=True)
        return {f"critic_{i + 1}": critic for i in range(self.config.num_critics)}

    def critic_targets(
        self,
        target_networks: extend.Networks,
        batch: extend.Batch,
        next_action: Array,
        bonus: Any = 0,
    ) -> dict[str, Any]:
        """What `critic_loss` needs. `bonus` is added to the value of each next action.

        Actions from replay and next actions differ, so a BatchNorm must see both in one batch, here
        and in the loss (Bhatt et al. 2024).
        """
        now = batch.obs, batch.action
        next_q = self.lowest(target_networks, batch.next_obs, next_action, train=True, beside=now)
        targets = self.head.targets(next_q, batch.reward + batch.discount * bonus, batch.discount)
        return {"action": batch.action, "next": (batch.next_obs.raw, next_action), **targets}

    def lowest(self, networks: extend.Networks, obs: Any, action: Array, **how: Any) -> Array:
        """The outputs `[..., K]` of the critic that expects the least from an action."""

        def lower(a: Array, b: Array) -> Array:
            return jnp.where((self.head.mean(b) < self.head.mean(a))[..., None], b, a)

        return functools.reduce(
            lower, [networks[name](obs, action, **how)["q"] for name in self.critics]
        )

    def critic_loss(
        self, networks: extend.Networks, obs: Any, sample: Any, key: Array, settings: Arrays
    ) -> tuple[Array, Arrays]:
        """The sum of the critics' losses. What is logged is their mean."""
        outputs = [
            networks[name](obs, sample.action, beside=sample.next)["q"] for name in self.critics
        ]
        losses, terms = zip(*(self.head.loss(each, sample) for each in outputs), strict=True)
        means = {name: jnp.stack([each[name] for each in terms]).mean(0) for name in terms[0]}
        return self.critic_weight * jnp.stack(losses).sum(0), means

    def critic_update(self) -> extend.Update:
        return extend.Update(
            tuple(self.critics),
            self.critic_loss,
            learning_rate="critic_learning_rate",
            name="critic",
        )
