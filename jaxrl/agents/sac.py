"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018), with CleanRL's defaults."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from jaxrl import extend
from jaxrl.agents.critics import ClippedDoubleQ
from jaxrl.agents.deferred import jnp, lax
from jaxrl.extend import Key

if TYPE_CHECKING:
    from jax import Array

    Arrays = dict[str, Array]

_LOG_STD_RANGE = (-5.0, 2.0)


class SAC(ClippedDoubleQ):
    keys = {
        "entropy_coef": Key(
            "auto",
            "The weight of the entropy bonus. In SAC, `auto` learns it.",
            low=0,
            choices=("auto", float),
        ),
        "initial_entropy_coef": Key(
            None,
            "Where a learned `entropy_coef` starts. null is 1, or 0.01 with `normalize_rewards`, "
            "whose small rewards a larger bonus would drown.",
            low=0,
            above=True,
            static=True,
            needs=("agent.entropy_coef: auto", lambda agent: agent.learns_temperature),
        ),
        "target_entropy": Key(
            "auto",
            "The entropy that a learned `entropy_coef` steers towards, for actions from -1 to 1. "
            "`auto` is minus the number of their elements.",
            choices=("auto", float),
            needs=("agent.entropy_coef: auto", lambda agent: agent.learns_temperature),
        ),
    }
    defaults = {
        "agent.critic_learning_rate": 1e-3,
        "agent.warmup_env_steps": 5000,
        "agent.target_every_env_steps": 1,
    }
    critic_weight = 0.5  # equation 5

    @functools.cached_property
    def policy(self) -> extend.Gaussian:
        return extend.Gaussian(self.action_space.size)

    @property
    def learns_temperature(self) -> bool:
        return bool(self.config.entropy_coef == "auto")

    def networks(self) -> dict[str, extend.Network]:
        networks = {"actor": extend.Network({**self.policy.heads, "log_std": self.policy.size})}
        if self.learns_temperature:
            usual = 0.01 if self.config.normalize_rewards else 1.0
            first = self.config.initial_entropy_coef or usual
            networks["temperature"] = extend.Network({}, vectors={"log": [math.log(first)]})
        return networks | self.critics

    def draw(self, outputs: Arrays, noise: Array) -> tuple[Array, Array]:
        """An action `[..., A]` of the tanh-squashed Gaussian, and its log-density (equation 26)."""
        outputs = outputs | {"log_std": jnp.clip(outputs["log_std"], *_LOG_STD_RANGE)}
        drawn = self.policy.choose(outputs, None, noise)
        log_prob, _ = self.policy.log_prob_entropy(outputs, None, drawn)
        return jnp.tanh(drawn), log_prob - self.policy.log_squash(drawn)

    def act(
        self, outputs: Arrays, mask: Array | None, noise: Array | None, settings: Arrays
    ) -> Array:
        return jnp.tanh(outputs["policy"]) if noise is None else self.draw(outputs, noise)[0]

    def temperature(self, networks: extend.Networks, obs: Any, settings: Arrays) -> Array:
        if not self.learns_temperature:
            return settings["entropy_coef"]
        return lax.stop_gradient(jnp.exp(networks["temperature"](obs)["log"][..., 0]))

    def targets(
        self,
        networks: extend.Networks,
        target_networks: extend.Networks,
        batch: extend.Batch,
        key: Array,
        settings: Arrays,
    ) -> Arrays:
        """The soft Bellman target, with an action of the current policy (equations 3 and 5)."""
        noise = self.noise(key, batch.reward.shape)
        next_action, log_prob = self.draw(networks(batch.next_obs), noise)
        bonus = -self.temperature(networks, batch.obs, settings) * log_prob
        return self.critic_targets(target_networks, batch, next_action, bonus)

    def actor_loss(
        self, networks: extend.Networks, obs: Any, sample: Any, key: Array, settings: Arrays
    ) -> tuple[Array, Arrays]:
        """The losses of the policy (equation 9) and the temperature (equation 18), on one draw."""
        action, log_prob = self.draw(networks(obs), self.noise(key, sample.target.shape))
        temperature = self.temperature(networks, obs, settings)
        loss = temperature * log_prob - self.head.mean(self.lowest(networks, obs, action))
        terms = {"actor_loss": loss, "entropy": -log_prob, "temperature": temperature}
        if self.learns_temperature:
            by_default = self.config.target_entropy == "auto"
            wanted = -self.policy.size if by_default else settings["target_entropy"]
            shortfall = lax.stop_gradient(wanted + log_prob)
            loss -= networks["temperature"](obs)["log"][..., 0] * shortfall
        return loss, terms

    def updates(self) -> list[extend.Update]:
        trained = ("actor", "temperature") if self.learns_temperature else "actor"
        every = self.config.actor_every_updates
        actor = extend.Update(trained, self.actor_loss, every=every, name="actor")
        return [self.critic_update(), actor]
